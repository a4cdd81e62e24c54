"""One module a converter. `flow.Converter` says what a module defines."""
