"""The worker's side of the search for a quantized file that works."""

from ...case.converted import Converted
from ...case.pipeline import build_case
from ...case.stages import Stages
from ...core.result import Repair, not_compared
from ...repair.int8 import repaired
from ..part import PartRequest


def repair(request: PartRequest) -> Repair | None:
    """Return None for a model that the search does not take."""
    job = request.job
    assert request.failure is not None
    origin, subject = build_case(job, Stages(not_compared(*job.case.key)))
    assert isinstance(origin, Converted)
    return repaired(job, origin, subject, request.failure, request.seconds).repair
