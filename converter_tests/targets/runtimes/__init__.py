"""One module a runtime, each a `FileOpener`."""
