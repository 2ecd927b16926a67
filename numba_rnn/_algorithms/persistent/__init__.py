"""A weight kept on chip, for a time loop inside one kernel."""
