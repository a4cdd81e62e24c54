"""The compare stage where the file or the arithmetic has less precision than float32."""
