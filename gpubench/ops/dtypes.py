"""The dtypes' storage and precision."""

from typing import Any

import numpy as np

DType = np.dtype[Any]

_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "tf32": 10, "float32": 23, "float64": 52}


def storage(name: Any) -> DType:
    """The NumPy dtype in which arrays of this dtype are held."""
    if str(name) == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16
    dtype: DType = np.dtype("float32" if str(name) == "tf32" else name)
    return dtype


def is_float(dtype: DType) -> bool:
    return dtype.name in _MANTISSA_BITS


def arithmetic(name: str) -> str:
    """The dtype that sums are kept in."""
    return "float64" if name == "float64" else "float32"


def mantissa_bits(name: str) -> int:
    return _MANTISSA_BITS[name]


def epsilon(name: str) -> float:
    return 2.0 ** -mantissa_bits(name)


def finite_range(name: str) -> tuple[float, float]:
    """The smallest normal value and the largest one."""
    info = np.finfo(np.float16 if name == "float16" else np.dtype(arithmetic(name)))
    return float(info.smallest_normal), float(info.max)
