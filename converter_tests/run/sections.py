"""Refuses a model's section of ``setup.cfg`` whose name is misspelt, since its settings would be left out."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator, Sequence

from ..config.settings import SECTION, Settings, section_matches
from ..core.case import ModelRef
from ..core.errors import UsageError, suggest
from ..sources import CATALOGUES
from .catalogue import Catalogue


def refuse_misspelt_sections(settings: Settings, catalogue: Catalogue, selected: Sequence[ModelRef]) -> None:
    """A section may well be for a model that another run selects, so one that names any known model stands."""
    for pattern, _ in settings.sections:
        if any(section_matches(pattern, model) for model in selected):
            continue
        names = sorted({name for model in selected for name in (model.name, model.short_name)})
        file = re.fullmatch(r"([\w./~ -]+\.py)(:.*)?", pattern, flags=re.IGNORECASE)
        if file and os.path.isfile(os.path.expanduser(file[1])):
            is_suspect = any(section_matches(file[1], model) for model in selected)  # no other file is imported
        else:
            # A bare name may be a class in any file, so only its likeness to a selected model gives it away.
            lowered = [name.lower() for name in names]
            is_suspect = bool(file or difflib.get_close_matches(pattern.lower(), lowered, cutoff=0.7))
        known = _known_models(settings, catalogue, selected, pattern)
        if is_suspect and not any(model.problem or section_matches(pattern, model) for model in known):
            hint = suggest(pattern, names) or " Correct it, or remove the section."
            raise UsageError(f"setup.cfg: [{SECTION}:{pattern}] names no model that can be found.{hint}")


def _known_models(
    settings: Settings, catalogue: Catalogue, selected: Sequence[ModelRef], pattern: str
) -> Iterator[ModelRef]:
    """Those that are quickest to list come first."""
    yield from catalogue.defined_beside(selected)
    texts = [pattern, *settings.models]
    if ".py" not in pattern.lower():
        texts += [f"{source.name}/*" for source in CATALOGUES]
    for text in texts:
        with contextlib.suppress(UsageError):
            yield from (model for model in catalogue.resolve(text) if text == pattern or not model.problem)
