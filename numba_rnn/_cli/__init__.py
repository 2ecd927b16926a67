"""The `numba-rnn` command."""
