"""From the caller's arrays to an op's back end and back: checks, allocation, DLPack, autograd."""
