"""What follows from a graph, whatever its format."""

import numpy as np

from converter_tests.core.artifact import Precision
from converter_tests.core.trace import Grid, Operator, OperatorRole
from converter_tests.targets.graph import Graph, GraphTensor, dequantize, unpack_bits

GRID = Grid.of(0.5, 0, "int8")
TENSORS = {
    **{name: GraphTensor(name, "float32") for name in ("x", "y", "made")},
    **{name: GraphTensor(name, "int8", (4,), Precision.INT8, is_reduced=True, grid=GRID) for name in ("q", "r")},
    "weights": GraphTensor("weights", "int4", (4, 4), Precision.INT8_DYNAMIC, is_reduced=True, is_stored=True),
}


def graph_of(*steps, body=()):
    """Each step is a role, the names that it reads, and the one that it writes."""
    main, called = (
        [Operator("", role.name, tuple(reads.split()), (written,), role) for role, reads, written in operators]
        for operators in (steps, body)
    )
    return Graph(main, [called], TENSORS, {"in": "x"}, {"out": "y"}, list, None)


def between_casts(role, reads="q"):
    return graph_of((OperatorRole.QUANTIZE, "x", "q"), (role, reads, "r"), (OperatorRole.QUANTIZE, "r", "y"))


def test_only_the_tensors_that_operators_use_decide_the_precision():
    assert graph_of((OperatorRole.COMPUTE, "x", "y")).label == "fp32"
    assert (
        graph_of((OperatorRole.CALL, "x", "y"), body=[(OperatorRole.COMPUTE, "x weights", "made")]).label
        == "int4-dynamic"
    )
    assert between_casts(OperatorRole.COMPUTE, "q weights").label == "int8 with int4 weights"


def test_a_float_input_or_output_has_the_range_of_its_cast():
    graph = between_casts(OperatorRole.COMPUTE)
    assert (graph.ranges("inputs"), graph.ranges("outputs")) == ({"in": GRID}, {"out": GRID})


def test_a_file_only_rounds_if_it_neither_computes_with_integers_nor_stores_them():
    assert [between_casts(role).roundings().grids for role in (OperatorRole.MOVE, OperatorRole.SELECT)] == [1, 1]
    assert between_casts(OperatorRole.COMPUTE).roundings() is None
    assert (
        graph_of((OperatorRole.QUANTIZE, "weights", "made"), (OperatorRole.COMPUTE, "x made", "y")).roundings() is None
    )


def test_what_is_made_of_reduced_constants_is_one_too_unless_a_body_makes_it():
    graph = graph_of((OperatorRole.QUANTIZE, "weights", "made"), (OperatorRole.CALL, "made", "y"))
    assert (graph.constants, graph.reduced_tensors() & {"made", "y"}) == ({"weights", "made"}, {"made"})


def test_scales_apply_by_channel_or_by_block():
    values = unpack_bits(np.array([[0x21, 0x43], [0x65, 0x87]], np.uint8), 4)
    assert dequantize(values, [1, 10], [0, 5], axis=0).values.tolist() == [[1, 2, 3, 4], [0, 10, 20, 30]]
    by_block = dequantize(values, [[1, 2], [3, 4]], 0, axis=1, block=2)
    assert by_block.values.tolist() == [[1, 2, 6, 8], [15, 18, 28, 32]]
