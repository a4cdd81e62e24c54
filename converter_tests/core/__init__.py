"""The data that crosses processes, and the few helpers that every layer needs."""
