"""The checks of a file, or of an arithmetic, that has less precision than float32."""
