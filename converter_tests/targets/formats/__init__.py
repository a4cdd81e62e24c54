"""Reads converted files without running them: to check them, and to look inside quantized ones.

A runtime's `inspector` is optional. Without one, a quantized file is judged by its outputs alone. It defines:

- ``read_graph(path)``, which returns an object with the file's `precision`, the operators left in float as
  ``float_ops()``, and what each input or output can represent as ``ranges("inputs")`` and ``ranges("outputs")``.
- ``layer_noise(graph, artifact, inputs, options, threads)``, which returns a `LayerNoise` for each layer.
- ``wrong_weights(graph, artifact)``, which returns a line for each layer whose weights were not simply rounded.
"""
