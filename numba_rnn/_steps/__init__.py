"""A user's step: `tracing` turns it into a `graph`, `derivatives` adds the backward step, and `source` writes both."""
