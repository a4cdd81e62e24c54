"""Quantized TFLite files: making them, reading them, and measuring what quantization cost."""
