"""Tables: finding one in a file, reading its numbers and times, and making examples of it."""
