"""What `explain` asks of a worker: cutting out a part of the model, trying it, and writing its reproducer."""
