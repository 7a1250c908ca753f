"""What each command of `rnn-layer` does. `cli` loads these only once it has a command to run."""
