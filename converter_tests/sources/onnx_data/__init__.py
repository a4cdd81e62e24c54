"""ONNX test data: a model with ``test_data_set_*`` folders beside it."""
