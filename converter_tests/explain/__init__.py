"""`explain`: the search runs in the parent, and the probes that answer its questions run in workers."""
