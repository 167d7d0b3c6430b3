"""The ways in which an op is carried out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpubench.model import Scalar, Shape


@dataclass(frozen=True)
class Scratch:
    """Working memory, zeroed once, and shared by the launches that give the same name."""

    name: str
    nbytes: int


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel.

    `args` are names of the op's arrays, Scratch buffers and NumPy scalars; left out, they are
    inputs, outputs, `n` and the op's scalars. `defines` are compile-time constants.
    """

    groups: int | Shape
    group: int | Shape = 256
    entry: str | None = None
    args: Sequence[str | Scratch | np.generic] | None = None
    defines: Mapping[str, Scalar] = field(default_factory=dict)
