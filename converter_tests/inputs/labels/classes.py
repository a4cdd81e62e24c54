"""How labels name a class and an input."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from ...core.errors import UsageError, some, suggest
from ...core.files import MIB, read_text, shown
from .wordnet import IMAGENET_IDS

# A classifier's classes, as labels name them.

_NO_NAMES = " --classes gives the names. For an embedding, give --task embedding."


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def name_key(name: str) -> str:
    # macOS stores an accent as a character of its own, and editors do not.
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold().removeprefix("./")


def class_names(file: Path | None, count: int | None, own: Sequence[str] = ()) -> Sequence[str]:
    """`count` is how many scores a classifier gives, and `own` are the names that the model brings."""
    if file:
        names = [line.strip() for line in read_text(file, 16 * MIB).splitlines() if line.strip()]
        if count and len(names) != max(count, 2):
            raise UsageError(f"{shown(file)} names {len(names)} classes, but the model has {max(count, 2)}")
        return names
    if count == len(IMAGENET_IDS):
        return _imagenet_names()
    return own if len(own) == count else ()


def _imagenet_names() -> list[str]:
    from torchvision.models import ResNet18_Weights

    return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])


class Classes:
    """Class indices by number, name or WordNet id. Case, and spaces against underscores, do not matter."""

    def __init__(self, count: int, names: Sequence[str]) -> None:
        self.count = count
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            # ImageNet's own list reads "n02124075 Egyptian cat" and "tabby, tabby cat".
            for synonym in (name, *re.sub(r"^(n\d{8}) ", r"\1,", name).split(",")):
                self._indices[plain(synonym)].add(index)

    def is_name(self, label: str) -> bool:
        return bool(self._named(label))

    def _named(self, label: str) -> set[int]:
        key = plain(label)
        is_id = key not in self._indices and re.fullmatch(r"n\d{8}", key)
        return (self._by_wordnet_id if is_id else self._indices).get(key, set())

    @functools.cached_property
    def _by_wordnet_id(self) -> dict[str, set[int]]:
        """An id stands for its class's name, or in ImageNet's own order for its place, however the name is spelt."""
        named = [self._indices.get(plain(name), set()) for name in _imagenet_names()]
        in_place = sum(place in indices for place, indices in enumerate(named))
        if self.count == len(named) and 2 * in_place > len(named):
            named = [{place} for place in range(len(named))]
        return dict(zip(IMAGENET_IDS, named, strict=True))

    def find(self, label: str) -> set[int]:
        """ImageNet has two classes called maillot, so a name can stand for several."""
        named = self._named(label)
        if named:
            return named
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?([eE]\+[0-9]{2})?", label.strip()):  # as np.savetxt writes it too
            return set()
        number = float(label)
        return {int(number)} if number.is_integer() and number < self.count else set()

    def require(self, label: str, place: str) -> set[int]:
        found = self.find(label)
        if found:
            return found
        hint = suggest(plain(label), self._indices) or _NO_NAMES
        raise UsageError(f"{place}: {label!r} is neither a class name nor an index below {self.count}.{hint}")


class Identities(Classes):
    """An embedding has no classes of its own, so any name will do."""

    def __init__(self) -> None:
        super().__init__(0, ())

    def find(self, label: str) -> set[int]:
        return self._indices.setdefault(plain(label), {len(self._indices)})


# Which input a path among the labels stands for, though it may come from another folder or another machine.

Parts = tuple[str, ...]  # a file's name, and then its folders from the innermost


def split_of(folder: str) -> str:
    """Return train, val or test for a folder such as `valid` or `train2017`, and nothing for any other."""
    match = re.fullmatch(r"(train|val|test)(ing|id|idation)?[_-]?[0-9]*", folder.casefold())
    return match[1] if match else ""


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _parts(name: str | Path) -> Parts:
    return tuple(part for part in name_key(str(name)).split("/") if part not in ("", "."))[::-1] or ("",)


class Pairing:
    """An input gets the name that ends most like its own path, unless that is plainly another file's."""

    def __init__(self, source: Path, names: Iterable[str], any_suffix: bool = True) -> None:
        """`names` are as the file `source` gives them, or relative to the folder `source`."""
        self._source = source
        self._parts = {name: _parts(name) for name in names}
        self._folders = {folder for parts in self._parts.values() for folder in parts[1:]}
        self._by_ending: dict[Parts, list[str]] = defaultdict(list)
        for name, (last, *folders) in self._parts.items():
            for key in {last, os.path.splitext(last)[0] if any_suffix else last}:
                for depth in range(len(folders) + 1):
                    self._by_ending[key, *folders[:depth]].append(name)

    def pair(self, files: Sequence[Path]) -> dict[Path, list[str]]:
        """Return the names that fit each file best. A file may have none."""
        paired = {file: self._closest(file) for file in files}
        owners: dict[str, Path] = {}
        for file, names in paired.items():
            for name in names:
                if owners.setdefault(name, file) != file:
                    raise UsageError(
                        f"{shown(self._source)}: {name} could belong to {shown(owners[name])} or to {shown(file)}; "
                        "add its folder"
                    )
        return paired

    def owners(self, files: Sequence[Path]) -> dict[str, Path]:
        """Return the input of each name that has one. A spare `a.png` beside `val/a.png` is a second name for it."""
        endings: dict[Parts, set[Path]] = defaultdict(set)
        for file in files:
            own = _parts(file)
            for length in range(1, len(own) + 1):
                endings[own[:length]].add(file)
        spare = {name: min(endings[parts]) for name, parts in self._parts.items() if len(endings[parts]) == 1}
        return spare | {name: file for file, names in self.pair(files).items() for name in names}

    def refusal(self, absent: Sequence[Path]) -> UsageError:
        """Return the error for files that need a label and have none."""
        namesakes = self._ending_like(absent[0], 0)
        hint = f". It has {some(namesakes, 2)}, which seems to be for another folder" if namesakes else ""
        return UsageError(f"{shown(self._source)} has no label for {some(map(shown, absent))}{hint}")

    def _ending_like(self, file: Path, depth: int) -> list[str]:
        """Return the names that share the file's name and so many of its folders."""
        last, *folders = _parts(file)
        keys = ((key, *folders[:depth]) for key in (last, os.path.splitext(last)[0]))
        return list(dict.fromkeys(name for key in keys for name in self._by_ending.get(key, ())))

    def _closest(self, file: Path) -> list[str]:
        for depth in reversed(range(len(_parts(file)))):
            names = self._ending_like(file, depth)
            names = [name for name in names if not self._is_other(name, file, depth)]
            if len(names) > 1:
                likeness = {name: self._likeness(name, file) for name in names}
                best = max(likeness.values())
                names = [name for name in names if likeness[name] == best]
            if names:
                return names
        return []

    def _likeness(self, name: str, file: Path) -> tuple[int, bool, bool]:
        """Between names that end alike: their splits and other folders, then the suffix, then the letters' case."""
        own, parts = _parts(shown(file)), self._parts[name]
        return len({*own[1:]} & {*parts[1:]}), parts[0] == own[0], _path(name).stem == file.stem

    def _is_other(self, name: str, file: Path, depth: int) -> bool:
        """Whether a name that shares `depth` folders with the file is another's, as train/1.txt beside val/1.jpg."""
        folders = self._parts[name][1:]
        if len(folders) == depth:
            return False
        own = _parts(shown(file))[1:]
        splits = {next(filter(None, map(split_of, path)), "") for path in (own, folders)} - {""}
        has_own_labels = any(folder in self._folders and folder not in folders for folder in own[depth:])
        return len(splits) > 1 or has_own_labels or self._leads_elsewhere(name, file, depth)

    def _leads_elsewhere(self, name: str, file: Path, depth: int) -> bool:
        """Whether the folder in which the two paths part is here too, and holds another input of that name."""
        if len(file.parents) <= depth + 1:
            return False
        namesake = file.parents[depth + 1].joinpath(*_path(name).parent.parts[-depth - 1 :], file.name)
        return namesake != self._source / name and os.path.isfile(namesake) and not namesake.samefile(file)
