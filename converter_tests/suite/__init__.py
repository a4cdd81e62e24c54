"""The unittest front end: one real method a case, with the selected cases running in parallel behind them."""

from .metaclass import TestModelMeta

__all__ = ["TestModelMeta"]
