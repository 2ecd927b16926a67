"""A residual sum and the RMS norm after it, in one launch. Like `mamba_step`, it is internal, and serves generation."""
