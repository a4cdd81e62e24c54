"""Finding, building and feeding PyTorch models. Only `catalogue` is imported outside workers."""
