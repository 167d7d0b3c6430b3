"""What built-in ops say of themselves beyond the public options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpubench.model import Param, SizeKind
from gpubench.ops.data import Distribution


@dataclass(frozen=True)
class Traits:
    builtin: bool = False
    family: str | None = None
    size_kind: SizeKind | None = None
    sizes: tuple[str, ...] = ()
    fixed_dtype: str | None = None
    params: tuple[Param, ...] = ()  # choices and help for the reference's scalars
    settings: tuple[Param, ...] | None = None  # those of cache, data and seed that apply
    library_first: tuple[str, ...] = ("cpu",)  # backends whose default impl is `library`
    distribution: Distribution | None = None
    # The rest are callbacks, called as `shapes` is.
    expect: Callable[..., Any] | None = None  # a leaner way to the reference's values
    widens: Callable[..., bool] | None = None  # whether `expect` holds all arrays in float64
    probe: Callable[..., Any] | None = None  # a second distribution, whose result is exact
    note: Callable[..., str] | None = None  # about the outputs, for the row
    footprint: Callable[..., tuple[int, int]] | None = None  # a routine's device and host bytes
