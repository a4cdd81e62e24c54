"""One module a runtime, each a `FileOpener`, and a `Tracer` for those that can show what each operator computes."""
