"""Data sources, one to a file, and the batching that they share."""
