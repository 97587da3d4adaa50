"""The `torch.nn` side of the privacy encoder."""
