"""How much noise reduced precision may add, in dB. The figures lie below what sound files were measured to score."""

import math

from ..core.artifact import Arithmetic, Precision

MIN_SNR = {Precision.FP16: 35.0, Precision.INT8_DYNAMIC: 6.0, Precision.INT8: 4.0}
MIN_ARITHMETIC_SNR = {Arithmetic.FLOAT16_RESULTS: 30.0, Arithmetic.FLOAT16: 20.0}
MIN_LAYER_SNR = {Precision.FP16: 60.0, Precision.INT8_DYNAMIC: 20.0, Precision.INT8: 20.0}


def default_budget(precision: Precision, arithmetic: Arithmetic) -> float:
    """Where both the file and the arithmetic lose precision, it is the lower of their budgets."""
    return min(MIN_SNR.get(precision, math.inf), MIN_ARITHMETIC_SNR.get(arithmetic, math.inf))
