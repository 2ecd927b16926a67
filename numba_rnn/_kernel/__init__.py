"""What `numba_rnn.kernel` is made of."""
