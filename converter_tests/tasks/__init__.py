"""What a trained model's output is for, with one module for each task's metric. Start with `metric`."""
