"""A `chunked.problem.Problem` one step at a time: for one token, for float64 and old cards, and on the CPU."""
