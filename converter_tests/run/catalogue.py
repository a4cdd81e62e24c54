"""From MODEL as typed to model references. Listing needs imports, so a worker does it and the answer is cached."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..core import store
from ..core.case import ModelRef, Source
from ..core.environment import missing_extra, package_stamp, stamp
from ..core.errors import PACKAGE, UsageError, some, suggest
from ..core.files import digest, shown, write_text
from ..core.syntax import parse_arguments
from ..sources.timm_families import FAMILIES
from .pool import Pool, Task

USERS_MODULE = "models"


@dataclass(frozen=True)
class Listing:
    """The models in one place."""

    models: tuple[tuple[str, ...], ...] = ()  # (attribute, location)
    parameters: tuple[int, ...] = ()
    others: tuple[str, ...] = ()  # what else can be named there: factories, instances, classes with arguments
    sources: tuple[str, ...] = ()
    problem: str = ""
    key: str = ""


class Catalogue:
    def __init__(self, out: Path, timeout: float = 300) -> None:
        self._folder, self._timeout = out / ".listings", timeout
        self._listed: dict[tuple[Source, str], Listing] = {}

    def torchvision(self) -> list[ModelRef]:
        return self._named(Source.TORCHVISION)

    def timm(self) -> list[ModelRef]:
        if problem := missing_extra("timm", "timm"):
            raise UsageError(problem)
        return self._named(Source.TIMM)

    def custom(self) -> list[ModelRef]:
        """Ours, and those of a `models` module or package in the working directory."""
        found = self._named(Source.CUSTOM)
        if Path(f"{USERS_MODULE}.py").is_file() or any(Path(USERS_MODULE).glob("**/*.py")):
            listing = self._list(Source.MODULE, USERS_MODULE)
            if listing.problem:
                return [
                    *found,
                    ModelRef(f"custom/{USERS_MODULE}", Source.MODULE, USERS_MODULE, problem=listing.problem),
                ]
            for attribute, location, *problem in listing.models:
                model = ModelRef(f"custom/{attribute}", Source.MODULE, attribute, location, sources=listing.sources)
                found.append(replace(model, problem="".join(problem)))
        return found

    def select(self, texts: Iterable[str]) -> list[ModelRef]:
        """The models that the texts name, each once. With no text, the torchvision and custom ones."""
        found = [model for text in texts for model in self.resolve(text)] or [*self.torchvision(), *self.custom()]
        unique: dict[str, ModelRef] = {}
        for model in found:
            other = unique.setdefault(model.name, model)
            if (other.source, other.location) != (model.source, model.location):
                places = [place.location or "converter-tests" for place in (other, model)]
                raise UsageError(f"two models are named {model.name}, in {places[0]} and {places[1]}: rename one")
        return list(unique.values())

    def resolve(self, text: str) -> list[ModelRef]:
        """One MODEL. It is an error if it names nothing."""
        head, arguments = split_arguments(text.strip())
        parse_arguments(arguments)
        place, colon, attribute = head.rpartition(":")
        if head.lower().endswith(".py") or colon:
            found = self._users(place, attribute) if colon and not head.lower().endswith(".py") else self._users(head)
        else:
            found = self._from_catalogue(head)
        return [replace(model, name=model.name + arguments, arguments=arguments) for model in found]

    def _from_catalogue(self, text: str) -> list[ModelRef]:
        prefix, _, pattern = text.rpartition("/")
        sources = {"torchvision": self.torchvision, "timm": self.timm, "custom": self.custom}
        source = prefix.lower() or "torchvision"
        if source not in sources or Path(text).is_file():
            raise UsageError(
                f"{text!r} is not a model. Write NAME, timm/NAME, custom/NAME, file.py[:Name] or package.module:Name; "
                f"weights go in --checkpoint.{suggest(prefix, sources)}"
            )
        models = sources[source]()
        architecture, dot, tag = pattern.partition(".") if source == "timm" else (pattern, "", "")
        if source == "timm" and pattern == "families":
            return [replace(m, parameters=FAMILIES[m.attribute]) for m in models if m.attribute in FAMILIES]
        found = [m for m in models if fnmatch.fnmatchcase(m.attribute, architecture)] or [
            m for m in models if fnmatch.fnmatchcase(m.attribute.lower(), architecture.lower())
        ]
        # A model that the user asks for may be in the very module that failed to import.
        found = found or [model for model in models if model.problem]
        if not found:
            known = [m.name if prefix else m.attribute for m in models]
            elsewhere = [] if prefix else [m.name for m in self.custom() if m.attribute.lower() == pattern.lower()]
            hint = f" Did you mean {elsewhere[0]}?" if elsewhere else suggest(text, known)
            raise UsageError(f"no model matches {text!r}.{hint or ' `converter-tests list` shows the models.'}")
        if tag and (known_tags := self._list(Source.TIMM).others):
            for model in found:
                if (name := f"{model.attribute}.{tag}") not in known_tags:
                    tags = [other for other in known_tags if other.startswith(f"{model.attribute}.")]
                    raise UsageError(f"timm has no weights {name}. It has: {some(tags) or 'none for this model'}")
        return [replace(m, name=m.name + dot + tag, attribute=m.attribute + dot + tag) for m in found]

    def _users(self, place: str, attribute: str = "") -> list[ModelRef]:
        if place.lower().endswith(".py"):
            path = Path(os.path.abspath(Path(place).expanduser()))
            if not path.is_file():
                nearby = [shown(other) for other in path.parent.glob("*.py")]
                raise UsageError(f"{place} does not exist.{suggest(place, nearby)}")
            source, location, place = Source.FILE, str(path), shown(path)
        elif re.fullmatch(r"\w+(\.\w+)*", place) and attribute:
            source, location = Source.MODULE, place
        else:
            raise UsageError(f"{place}:{attribute} is not a model. Write file.py:Name or package.module:Name")
        listing = self._list(source, location, whole_package=False)
        base = ModelRef(place, source, location=location, problem=listing.problem, sources=listing.sources)
        known = [model[0] for model in listing.models]
        if attribute:
            if not listing.problem and attribute.partition(".")[0] not in listing.others:
                raise UsageError(f"{place} defines no {attribute}.{suggest(attribute, listing.others)}")
            known = [attribute]
        elif listing.problem:
            return [replace(base, attribute=Path(place).stem)]
        elif not known:
            raise UsageError(
                f"{place} defines no nn.Module class that needs no arguments. Name a class with its arguments, "
                f"a factory or an instance: '{place}:Name(width=8)'"
            )
        return [replace(base, name=f"{place}:{name}", attribute=name) for name in known]

    def _named(self, source: Source) -> list[ModelRef]:
        listing = self._list(source)
        if listing.problem:
            raise UsageError(f"cannot list the {source} models: {listing.problem}")
        return [
            ModelRef(f"{source}/{attribute}", source, attribute, location, parameters=parameters)
            for (attribute, location), parameters in zip(listing.models, listing.parameters, strict=True)
        ]

    def _list(self, source: Source, location: str = "", whole_package: bool = True) -> Listing:
        place = (source, f"{location}{'.*' * whole_package}")
        if place not in self._listed:
            self._listed[place] = self._list_anew(source, location, whole_package)
        return self._listed[place]

    def _list_anew(self, source: Source, location: str, whole_package: bool) -> Listing:
        users = source in (Source.FILE, Source.MODULE)
        basis = [sys.prefix, stamp([PACKAGE / "sources"]), package_stamp(source) if not users else os.getcwd()]
        if users and whole_package:
            basis.append(stamp(sorted(Path(USERS_MODULE).glob("**/*.py"))))
        file = self._folder / f"{source}-{digest(location, whole_package)}.json"
        with contextlib.suppress(UsageError, ValueError):
            cached: Listing = store.decode(Listing, store.read_json(file), "")
            if cached.key == digest(basis, stamp(cached.sources)):
                return cached
        with Pool(["torch", "torchvision"], jobs=1) as pool:
            pool.submit(
                Task("converter_tests.sources.listing:list_models", (source, location, whole_package), self._timeout)
            )
            outcome = next(iter(pool))
        if outcome.failure:
            return Listing(problem=f"importing {shown(location) if location else source} failed: {outcome.detail}")
        listing: Listing = replace(outcome.value, key=digest(basis, stamp(outcome.value.sources)))
        # A failed import may be cured by an install, which no stamp shows.
        if all(len(model) == 2 for model in listing.models):
            with contextlib.suppress(OSError, UsageError):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_text(file, store.to_json(listing))
        return listing


def split_arguments(text: str) -> tuple[str, str]:
    """``a.py:Net(8)`` as ``a.py:Net`` and ``(8)``. A folder's name may hold parentheses too."""
    match = re.fullmatch(r"(.*?\.py:[\w.]+|[^()]*)(\(.*\))", text, flags=re.DOTALL | re.IGNORECASE)
    return (match[1], match[2]) if match else (text, "")


def names_one_model(text: str) -> bool:
    """Whether MODEL names a model exactly, rather than by a glob, a whole file or a selection."""
    head = split_arguments(text.strip())[0]
    return not (head.lower().endswith(".py") or head == "timm/families" or (":" not in head and set(head) & set("*?[")))
