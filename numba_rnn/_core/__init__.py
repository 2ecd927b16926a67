"""What every layer stands on: an op's contract, checks, types, sequences and the disk cache."""
