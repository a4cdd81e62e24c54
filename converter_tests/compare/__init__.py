"""Expected against actual arrays. Needs numpy alone."""
