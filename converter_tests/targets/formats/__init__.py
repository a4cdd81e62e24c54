"""Reads converted files: to check them, and to look inside those of reduced precision.

A runtime's `inspector` is optional. Without one, such a file is judged by its outputs alone. It defines what follows,
with the types of ``core.trace``. A `feed` holds one call's inputs as the file takes them.

- ``read_graph(path, signature)`` returns an object with the file's `precision`, a finer `label` for that, the operators
  left in float as ``float_ops()``, and the `Grid` of each input or output as ``ranges("inputs")`` and so on.
- ``trace(graph, artifact, feed, options, threads, narrow, only)`` returns a `Trace`: in float32, or with `narrow` in
  the arithmetic that the options choose. Then `only` may list the tensors to show.
- ``twins(graph, artifact, feeds, options, threads)`` yields `Twins` for each layer and each feed.
- ``stored_weights(graph)`` yields each layer's `StoredWeights`.
"""
