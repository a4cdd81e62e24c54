"""Reads converted files without running them, to check them and to look inside quantized ones."""
