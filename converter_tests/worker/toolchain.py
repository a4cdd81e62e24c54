"""From a case's target to its toolchain, with the options as converters and runtimes read them."""

import inspect
from pathlib import Path
from typing import Any

from .. import targets
from ..core.artifact import NCHW, NHWC, Precision
from ..core.case import Case, TargetSpec
from ..core.errors import UsageError, suggest
from ..core.files import MIB
from ..core.store import read_json
from ..sources import user_code
from ..targets.converters.user import Target
from ..targets.toolchain import Toolchain
from . import process


def toolchain_for(case: Case) -> Toolchain:
    flow = targets.flow_of(case.target)
    given = dict(case.target.options)
    options = flow.with_defaults({key: value for key, value in given.items() if key in flow.options})
    options["arguments"] = {key: value for key, value in given.items() if key not in flow.options}
    options["files"] = {key: read_json(path, MIB) for key, path in flow.option_files(given).items()}
    if "layout" in flow.options and flow.options["layout"].per_tensor:
        items = options["layout"] if isinstance(options["layout"], tuple) else (options["layout"],)
        options["layouts"] = {name: layout for name, _, layout in (item.rpartition(":") for item in items)}
        options["layout"] = options["layouts"].pop("", flow.options["layout"].default)
    if case.target.file:
        options["target"] = _users_target(case.target)
    return Toolchain(flow, options, Precision(options.get("precision", Precision.FP32)), process.threads())


def _users_target(spec: TargetSpec) -> Target:
    module = user_code.import_file(Path(spec.file))
    name = spec.name.rpartition(":")[2]
    kind: Any = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Target)):
        hint = suggest(name, vars(module)) if kind is None else ""
        raise UsageError(f"{spec.name} is not a subclass of converter_tests.Target.{hint}")
    try:
        inspect.signature(kind).bind(**dict(spec.options))
    except TypeError as error:
        raise UsageError(f"{spec.name}: {error}") from None
    target: Target = kind(**dict(spec.options))
    if target.layout not in (NCHW, NHWC):
        raise UsageError(f"{spec.name}: layout must be 'nchw' or 'nhwc', not {target.layout!r}")
    return target
