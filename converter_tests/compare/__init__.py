"""Expected against actual arrays. Needs numpy and scipy alone."""
