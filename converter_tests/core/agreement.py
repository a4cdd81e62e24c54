"""How a file from elsewhere agrees with PyTorch, layer by layer. It is stored in ``results.json``."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerAgreement:
    """What one of PyTorch's operators computes, against its twin in the file. Both start from the file's values."""

    name: str  # of the module
    op: str
    file_op: str
    snr_db: float
    departs: bool = False


@dataclass(frozen=True)
class Departure:
    """A place at which the file computes something else than PyTorch."""

    layers: tuple[str, ...]  # those that the file computes together there, or between which the fault lies
    file_ops: tuple[str, ...]
    is_exact: bool  # one layer is to blame, rather than a span
    is_confirmed: bool  # given the file's value there, PyTorch agrees with the file again
    others: tuple[str, ...] = ()  # the other places that depart
