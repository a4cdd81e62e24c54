"""One module a runtime. `flow.Runtime` says what a module defines."""
