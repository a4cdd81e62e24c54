"""litert-torch names a tensor by the calls that made it, each as ``package.Class_attribute``."""

import re


def attribute_in(step: str) -> str:
    """Return the attribute's name, as far as the text tells it.

    Both names may hold underscores, so the class is taken to end with its last capitalised word. Of ``Block_fast_0``
    that leaves ``fast_0``, which only the model can put right.
    """
    return re.sub(r"^.*?\.?_?[A-Z][A-Za-z0-9]*(_[A-Z][A-Za-z0-9]*)*_", "", step, count=1)
