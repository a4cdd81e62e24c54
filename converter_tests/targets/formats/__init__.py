"""Reads converted files: to check them, and to look inside those of reduced precision.

A runtime's `inspector` is optional. Without one, such a file is judged by its outputs alone. It defines what follows,
with the types of ``core.trace``.

- ``read_graph(path, signature)`` returns an object with the file's `precision`, a finer `label` for that, the operators
  left in float as ``float_ops()``, and the `Grid` of each input or output as ``ranges("inputs")`` and so on.
  Its ``reduced_constants()`` lists every `ReducedConstant`, and its ``roundings()`` returns the file's `Roundings`, or
  None if the file stores quantized weights or computes in reduced precision.
- ``traces(graph, artifact, options, watch)`` yields a `Trace` for each call that the `Watch` lists.
- ``twins(graph, artifact, options, watch)`` yields `Twins` for each layer in each of those calls.
- ``stored_weights(graph)`` yields each layer's `StoredWeights`. A reduced constant that is among the sources of none
  is reported as not checked.
"""
