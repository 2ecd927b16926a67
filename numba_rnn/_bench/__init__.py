"""How ops, layers and models are checked and timed, for the tests, `numba-rnn check` and `numba-rnn bench`."""
