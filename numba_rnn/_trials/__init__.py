"""How an op is checked and timed. One table of ops drives the tests, `numba-rnn check` and `numba-rnn bench`."""
