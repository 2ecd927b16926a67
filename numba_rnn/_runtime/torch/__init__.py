"""The ops in torch: autograd, `torch.library`, and the fast path of a repeated call."""
