"""From a model whose file fails to a file that works. Only workers import this."""
