"""What a worker does with one case. Start with `pipeline`."""
