"""A classifier's classes, as labels name them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import UsageError, suggest
from ...core.files import MIB, read_text, shown

_NO_NAMES = " --classes gives the names. For an embedding, give --task embedding."


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def name_key(name: str) -> str:
    # macOS stores an accent as a character of its own, and editors do not.
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold().removeprefix("./")


def class_names(file: Path | None, count: int | None) -> Sequence[str]:
    """`count` is how many scores a classifier gives."""
    if file:
        names = [line.strip() for line in read_text(file, 16 * MIB).splitlines() if line.strip()]
        if count and len(names) != max(count, 2):
            raise UsageError(f"{shown(file)} names {len(names)} classes, but the model has {max(count, 2)}")
        return names
    if count == 1000:
        from torchvision.models import ResNet18_Weights

        return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])
    return ()


class Classes:
    """Class indices by number or by name. Case, and spaces against underscores, do not matter."""

    def __init__(self, count: int, names: Sequence[str]) -> None:
        self.count = count
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            # ImageNet's own list reads "n02124075 Egyptian cat" and "tabby, tabby cat".
            for synonym in (name, *re.sub(r"^(n\d{8}) ", r"\1,", name).split(",")):
                self._indices[plain(synonym)].add(index)

    def is_name(self, label: str) -> bool:
        return plain(label) in self._indices

    def find(self, label: str) -> set[int]:
        """ImageNet has two classes called maillot, so a name can stand for several."""
        named = self._indices.get(plain(label))
        if named:
            return named
        number = re.fullmatch(r"([0-9]{1,9})(\.0*)?", label.strip())
        return {int(number[1])} if number and int(number[1]) < self.count else set()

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
