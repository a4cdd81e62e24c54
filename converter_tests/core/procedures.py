"""All that differs between `run`, `verify`, `onnx-data` and the hunts. `Case.procedure` says which a case follows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Procedure:
    entry: str  # the function that a worker calls with the job, as module:name inside this package
    converts: bool = True  # otherwise the file was converted elsewhere
    keeps_weights: bool = False  # `--weights auto` leaves the model's weights as they are
    # The case is one of hundreds of tiny ones. It is not searched for hidden layers or for hints, it reserves little
    # memory, and it keeps no folder unless it fails.
    is_hunt: bool = False
    has_samples: bool = False  # it stands for several samples of an operator, rather than for one model


RUN = Procedure("worker.pipeline:test_case")
VERIFY = Procedure("worker.pipeline:test_case", converts=False, keeps_weights=True)
EXPLAIN_FILE = Procedure("explain.handed:explain_file", converts=False, keeps_weights=True)
STORED_DATA = Procedure("worker.stored:test_stored_data")
RANDOM_GRAPH = Procedure("hunting.single:test_graph", is_hunt=True)
OPERATOR_SAMPLE = Procedure("hunting.single:test_sample", keeps_weights=True, is_hunt=True)
OPERATOR = Procedure("hunting.operator:test_operator", keeps_weights=True, is_hunt=True, has_samples=True)
