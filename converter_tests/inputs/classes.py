"""A classifier's classes, as labels name them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import UsageError, suggest
from ..core.files import MIB, read_text, shown


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


class Classes:
    """Class indices by number or by name. Case, and spaces against underscores, do not matter."""

    def __init__(self, count: int, file: Path | None) -> None:
        self._count = count
        names: Sequence[str] = ()
        if file:
            names = [line.strip() for line in read_text(file, 16 * MIB).splitlines() if line.strip()]
            if len(names) != count:
                raise UsageError(f"{shown(file)} names {len(names)} classes, but the model has {count}")
        elif count == 1000:
            from torchvision.models import ResNet18_Weights

            names = ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            # ImageNet's own list reads "n02124075 Egyptian cat" and "tabby, tabby cat".
            for synonym in (name, *re.sub(r"^(n\d{8}) ", r"\1,", name).split(",")):
                self._indices[plain(synonym)].add(index)

    def find(self, label: str) -> set[int]:
        """ImageNet has two classes called maillot, so a name can stand for several."""
        named = self._indices.get(plain(label))
        if named:
            return named
        number = re.fullmatch(r"([0-9]{1,9})(\.0*)?", label.strip())
        return {int(number[1])} if number and int(number[1]) < self._count else set()

    def require(self, label: str, place: str) -> set[int]:
        found = self.find(label)
        if found:
            return found
        hint = suggest(plain(label), self._indices) if self._indices else " --classes gives the names."
        raise UsageError(f"{place}: {label!r} is neither a class name nor an index below {self._count}.{hint}")
