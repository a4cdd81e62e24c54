"""The parent's side of a run: selecting cases, resuming them, and handing them to workers here or on Ray."""
