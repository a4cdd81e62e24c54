"""A lasting copy of a kept file, since a case's folder is emptied whenever the case runs again."""

import shutil
from dataclasses import replace
from pathlib import Path

from ..core.case import Weights
from ..core.errors import UsageError
from ..core.files import RECORD, digest, folder_name, sha256, shown, walk
from ..core.job import Job
from ..core.result import Result, Status
from ..sources import LIVE


def with_lasting_file(job: Job, result: Result, out: Path) -> Result:
    """Conditioned weights are not for shipping, and a live module's folder is never used twice."""
    shippable = job.keep and result.status is Status.PASS and result.weights != Weights.CONDITIONED
    artifact = Path(result.artifact or "")
    if not (shippable and artifact.is_relative_to(job.folder)) or job.case.model.source == LIVE:
        return result
    ours = (RECORD, job.log.name)
    # Named after all the files, since an ONNX file's weights may lie beside it.
    contents = digest([sha256(path) for path in map(Path, walk(str(job.folder))) if path.name not in ours])
    folder = out / "kept" / f"{folder_name(job.case.model.short_name.lower())}-{contents[:12]}"
    try:
        shutil.copytree(job.folder, folder, ignore=shutil.ignore_patterns(RECORD), dirs_exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot copy {shown(artifact)} to {shown(folder)}: {error}") from None
    return replace(result, artifact=str(folder / artifact.relative_to(job.folder)))
