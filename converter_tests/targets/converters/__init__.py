"""One module a converter: an `Exporter`, a `Compiler` or a `Quantizer`."""
