"""A `chunked.problem.Problem` without tensor cores: for one token, for float64 and old cards, and on the CPU."""
