"""An internal op: a float32 matrix product on a GPU, with TF32 on or off whatever torch's setting for products says."""
