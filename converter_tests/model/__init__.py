"""PyTorch's side of a case: loading a model, its weights, the wrapper around it, its state and its reruns."""
