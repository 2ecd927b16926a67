"""What several ops share, each with the op's mathematics as a parameter."""
