"""The checks of a trained model's task. `losses` runs one judge for each output, and `lines` gives the findings."""
