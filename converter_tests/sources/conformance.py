"""Has the type checker hold each source's module to its protocols. Nothing here runs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import custom, hugging_face, live, ops, programs, python_code, random_graphs, timm, torchvision
    from .built import ModelLister, ModelLoader

    LOADERS: list[ModelLoader] = [
        custom,
        hugging_face,
        live,
        ops,
        programs,
        python_code,
        random_graphs,
        timm,
        torchvision,
    ]
    LISTERS: list[ModelLister] = [custom, hugging_face, ops, python_code, timm, torchvision]
