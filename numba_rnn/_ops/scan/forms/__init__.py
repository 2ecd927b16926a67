"""The ways to run a recurrence: as a `matrix` in chunks, `linear` in parallel, a `cell`, or a general `loop`."""
