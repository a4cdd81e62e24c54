"""From MODEL as typed to model references. Listing needs imports, so a worker does it."""

import contextlib
import fnmatch
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from .. import sources
from ..core.case import ModelRef, Source, SourceKind
from ..core.disk_cache import DiskCache
from ..core.environment import installed_stamp, missing_extra, package_stamp, stamp
from ..core.errors import PACKAGE, UsageError, some, suggest
from ..core.files import digest, refuse_lfs_pointer, shown
from ..core.syntax import parse_arguments
from ..sources import CATALOGUES, CUSTOM, EXPORTED, FILE, MODULE, TORCHSCRIPT, TORCHVISION, Listed, Listing
from .pool import Pool, WorkerTask
from .settings import Settings

USERS_MODULE = "models"
MAX_NUMBERS = 10_000
_USUAL_NUMBERS = "0..199"


class Catalogue:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listed: dict[tuple[Source, str], Listing] = {}

    def models_of(self, source: Source) -> list[ModelRef]:
        """All of a catalogue's. The custom ones include those of a `models` module in the working directory."""
        problem = missing_extra(source.extra, *source.packages)
        if problem:
            raise UsageError(problem)
        if source.numbered:
            return _numbered(source, "*")
        listing = self._list(source)
        if listing.problem:
            raise UsageError(f"cannot list the {source.name} models: {listing.problem}")
        found = _references(source, listing.models)
        if source == CUSTOM and (Path(f"{USERS_MODULE}.py").is_file() or any(Path(USERS_MODULE).glob("**/*.py"))):
            listing = self._list(MODULE, f"{USERS_MODULE}.*")
            listed = [Listed(USERS_MODULE, problem=listing.problem)] if listing.problem else listing.models
            found += [replace(m, source=MODULE, code_files=listing.code_files) for m in _references(CUSTOM, listed)]
        return found

    def select(self, texts: Iterable[str]) -> list[ModelRef]:
        """The models that the texts name, each once. With no text, the torchvision and custom ones."""
        found = [model for text in texts for model in self.resolve(text)]
        found = found or [*self.models_of(TORCHVISION), *self.models_of(CUSTOM)]
        unique: dict[str, ModelRef] = {}
        for model in found:
            other = unique.setdefault(model.name, model)
            if (other.source, other.location) != (model.source, model.location):
                places = [place.location or "converter-tests" for place in (other, model)]
                problem = f"two models are named {model.name}, in {places[0]} and {places[1]}: rename one"
                unique[model.name] = replace(other, problem=problem)  # it fails, and no other model has to
        return list(unique.values())

    def defined_beside(self, models: Iterable[ModelRef]) -> Iterator[ModelRef]:
        """All that the files and modules of these models define. Any of it may be a model."""
        for model in {one.location: one for one in models if one.source.kind is SourceKind.CODE}.values():
            listing = self._listed.get((model.source, model.location), Listing())
            place = model.name.removesuffix(f":{model.short_name}")
            yield from (replace(model, name=f"{place}:{name}", attribute=name, arguments="") for name in listing.names)

    def resolve(self, text: str) -> list[ModelRef]:
        """One MODEL. It is an error if it names nothing."""
        head, arguments = split_arguments(text.strip())
        parse_arguments(arguments)
        place, colon, attribute = head.rpartition(":")
        if head.lower().endswith(".pt2") and not Path(head).expanduser().is_file():
            raise UsageError(f"{head} does not exist")
        on_hub = _on_hub(head)
        if on_hub:
            found = [on_hub]
        elif Path(head).expanduser().is_file() and (program := _program(head)):
            found = [program]
        elif head.lower().endswith(".py") or colon:
            found = self._users(place, attribute) if colon and not head.lower().endswith(".py") else self._users(head)
        else:
            found = self._from_catalogue(head)
        return [replace(model, name=model.name + arguments, arguments=arguments) for model in found]

    def _from_catalogue(self, text: str) -> list[ModelRef]:
        prefix, _, pattern = text.partition("/") if "/" in text else ("", "", text)
        by_name = {source.name: source for source in CATALOGUES}
        source = by_name.get(prefix.lower() or TORCHVISION.name)
        if Path(text, "config.json").is_file() and source is None:
            raise UsageError(
                f"{text} is a folder. If it holds a Hugging Face model, write hf/{os.path.join('.', text)}"
            )
        if source is None or Path(text).is_file():
            forms = ", ".join(f"{other.name}/NAME" for other in CATALOGUES if other != TORCHVISION)
            raise UsageError(
                f"{text!r} is not a model. Write NAME, {forms}, file.py[:Name], package.module:Name, or a .pt2 or "
                f"TorchScript file; weights go in --checkpoint.{suggest(prefix, by_name)}"
            )
        if source.numbered:
            return _numbered(source, pattern)
        models = self.models_of(source)
        listing = self._list(source)
        if pattern in listing.selections:
            return _references(source, listing.selections[pattern])
        architecture, _, tag = pattern.partition(".") if listing.trained else (pattern, "", "")
        found = [m for m in models if fnmatch.fnmatchcase(m.attribute, architecture)] or [
            m for m in models if fnmatch.fnmatchcase(m.attribute.lower(), architecture.lower())
        ]
        # A model that the user asks for may be in the very module that failed to import.
        found = found or [model for model in models if model.problem]
        if not found:
            known = [m.name if prefix else m.attribute for m in models]
            elsewhere = [] if prefix else [m for m in self.models_of(CUSTOM) if m.attribute.lower() == pattern.lower()]
            hint = f" Did you mean {elsewhere[0].name}?" if elsewhere else suggest(text, known)
            if source.hub:
                hint = f" A published model is {source.name}/ORG/NAME, and a folder {source.name}/./FOLDER.{hint}"
            raise UsageError(f"no model matches {text!r}.{hint or ' `converter-tests list` shows the models.'}")
        return [_with_tag(model, tag, listing) for model in found] if tag else found

    def _users(self, place: str, attribute: str = "") -> list[ModelRef]:
        if place.lower().endswith(".py"):
            path = Path(os.path.abspath(Path(place).expanduser()))
            if not path.is_file():
                nearby = [shown(other) for other in path.parent.glob("*.py")]
                raise UsageError(f"{place} does not exist.{suggest(place, nearby)}")
            source = FILE
            location = str(path)
            place = shown(path)
        elif re.fullmatch(r"\w+(\.\w+)*", place) and attribute:
            source = MODULE
            location = place
        else:
            raise UsageError(f"{place}:{attribute} is not a model. Write file.py:Name or package.module:Name")
        listing = self._list(source, location)
        base = ModelRef(place, source, location=location, problem=listing.problem, code_files=listing.code_files)
        known = [model.attribute for model in listing.models]
        if attribute:
            if not listing.problem and attribute.partition(".")[0] not in listing.names:
                raise UsageError(f"{place} defines no {attribute}.{suggest(attribute, listing.names)}")
            known = [attribute]
        elif listing.problem:
            return [replace(base, attribute=Path(place).stem)]
        elif not known:
            raise UsageError(
                f"{place} defines no nn.Module class that needs no arguments. Name a class with its arguments, "
                f"a factory or an instance: '{place}:Name(width=8)'"
            )
        return [replace(base, name=f"{place}:{name}", attribute=name) for name in known]

    def _list(self, source: Source, location: str = "") -> Listing:
        if (source, location) not in self._listed:
            self._listed[source, location] = (
                self._cached(source) if source.kind is SourceKind.CATALOGUE else self._ask_worker(source, location)
            )
        return self._listed[source, location]

    def _cached(self, source: Source) -> Listing:
        """Only for a catalogue: what a user's code defines may depend on anything."""
        key = digest(installed_stamp(), stamp([PACKAGE / "sources"]), *map(package_stamp, source.packages))
        cache = DiskCache(self._settings.out / ".listings" / f"{source.name}.json", Listing, key)
        listing = None if self._settings.force else cache.read()
        if listing is None:
            listing = self._ask_worker(source, "")
            if not (listing.problem or any(model.problem for model in listing.models)):
                cache.write(listing)
        return listing

    def _ask_worker(self, source: Source, location: str) -> Listing:
        with Pool(["torch", *source.packages], jobs=1) as pool:
            pool.submit(WorkerTask(f"{sources.__name__}.{source.module}:list_models", location, self._settings.timeout))
            outcome = next(iter(pool))
        place = shown(location.removesuffix(".*")) if location else source.name
        return Listing(problem=f"importing {place} failed: {outcome.detail}") if outcome.failure else outcome.value


def _on_hub(text: str) -> ModelRef | None:
    """For ``hf/ORG/NAME[:PART]``. Only loading it tells whether it exists."""
    match = re.fullmatch(r"(\w+)/((?!families/)[^:*?]*/[^:*?]+(?::[\w.]+)?)", text)
    source = next((one for one in CATALOGUES if one.hub and match and one.name == match[1].lower()), None)
    if not (match and source) or (".py" in text and Path(text.partition(":")[0]).is_file()):
        return None
    problem = missing_extra(source.extra, *source.packages)
    if problem:
        raise UsageError(problem)
    return ModelRef(f"{source.name}/{match[2]}", source, match[2], trained=True)


def _program(place: str) -> ModelRef | None:
    """For a file that `torch.export.save` or `torch.jit.save` wrote, whatever its suffix."""
    path = Path(os.path.abspath(Path(place).expanduser()))
    refuse_lfs_pointer(path)
    source = EXPORTED if path.suffix.lower() == ".pt2" else None
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2] for name in archive.namelist()}
        source = TORCHSCRIPT if "constants.pkl" in members else EXPORTED if "archive_format" in members else source
    return ModelRef(shown(path), source, path.name, str(path), code_files=(str(path),)) if source else None


def _references(source: Source, listed: Iterable[Listed]) -> list[ModelRef]:
    return [ModelRef(f"{source.name}/{model.attribute}", source, **vars(model)) for model in listed]


def _numbered(source: Source, pattern: str) -> list[ModelRef]:
    match = re.fullmatch(r"([0-9]{1,9})(?:\.\.([0-9]{1,9}))?", _USUAL_NUMBERS if pattern == "*" else pattern)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not 0 < len(numbers) <= MAX_NUMBERS:
        raise UsageError(
            f"{source.name}/{pattern} is not a seed of up to 9 digits or a range of at most {MAX_NUMBERS:,} of them, "
            f"such as {source.name}/7 or {source.name}/{_USUAL_NUMBERS}"
        )
    return _references(source, (Listed(str(number)) for number in numbers))


def _with_tag(model: ModelRef, tag: str, listing: Listing) -> ModelRef:
    """The model with the published weights that the tag names."""
    name = f"{model.attribute}.{tag}"
    if name not in listing.trained:
        tags = some(other for other in listing.trained if other.startswith(f"{model.attribute}."))
        raise UsageError(f"{model.source.name} has no weights {name}. It has: {tags or 'none for this model'}")
    return replace(model, name=f"{model.name}.{tag}", attribute=name, trained=True)


def split_arguments(text: str) -> tuple[str, str]:
    """``a.py:Net(8)`` as ``a.py:Net`` and ``(8)``. A folder's name may hold parentheses too."""
    match = re.fullmatch(r"(.*?\.py:[\w.]+|[^()]*)(\(.*\))", text, flags=re.DOTALL | re.IGNORECASE)
    return (match[1], match[2]) if match else (text, "")


def is_pattern(text: str) -> bool:
    """Whether MODEL is a glob or a whole file, however many models that names."""
    head = split_arguments(text.strip())[0]
    return head.lower().endswith(".py") or (":" not in head and (".." in head or bool(set(head) & set("*?["))))
