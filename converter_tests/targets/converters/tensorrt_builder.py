"""TensorRT's builder, through Polygraphy: from an ``.onnx`` file to an engine."""

from dataclasses import replace

import tensorrt
from polygraphy.backend import trt

from ...core.artifact import Artifact
from ...core.errors import CaseError
from ..interface import Options, Workspace


def convert(artifact: Artifact, options: Options, workspace: Workspace) -> Artifact:
    tensorrt.init_libnvinfer_plugins(trt.get_trt_logger(), "")  # the parser looks operators up among them
    builder, network = trt.create_network()
    # Polygraphy's own loader logs the parser's errors, and raises without them.
    parser = tensorrt.OnnxParser(network, trt.get_trt_logger())
    if not parser.parse_from_file(str(artifact.path)) or parser.num_errors:
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise CaseError(f"TensorRT cannot parse the ONNX file: {errors or 'it gives no reason'}")
    limits = {tensorrt.MemoryPoolType.WORKSPACE: options["workspace"] << 20}
    config = trt.CreateConfig(tf32=options["tf32"], memory_pool_limits=limits)
    engine = workspace.folder / "model.engine"
    engine.write_bytes(bytes(trt.engine_bytes_from_network((builder, network, parser), config)))
    return replace(artifact, compiled=engine)
