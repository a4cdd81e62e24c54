"""`explain MODEL FILE`: finds the wrong layer of a file from elsewhere by its values, since its names may be any.

PyTorch's operators are `steps`, and the file's values are `tensors`. `twins` pairs the two, `search` finds where the
pairs end, and `causes` says what is wrong there. `answer` is the worker's entry.
"""
