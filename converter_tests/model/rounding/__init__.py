"""PyTorch's result once more in each other valid way, to tell a harmless difference from a fault."""
