"""Reads converted files: a `Checker` for each format, and an `Inspector` for those of reduced precision."""
