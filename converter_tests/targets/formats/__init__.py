"""For each format: its own terms, a reader that makes a `Graph` of it, and edits. Nothing here runs a file."""
