"""PyTorch's result once more with other rounding, to tell a difference that is rounding from a fault."""
