"""From sweeps to their cases."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpubench.model import (
    BACKENDS,
    FLOAT_DTYPES,
    ITEM_BYTES,
    SEED,
    Case,
    ImplInfo,
    OpInfo,
    SizeKind,
)
from gpubench.plan.cases import PlannedCase, collapsed
from gpubench.plan.config import Sweep
from gpubench.plan.document import refusal
from gpubench.plan.names import API_BACKENDS, AUTO, BEST, fold
from gpubench.plan.params import ParamAxis, param_axes
from gpubench.plan.shapes import operand_bytes, shape_for
from gpubench.plan.sizes import Sizes, sizes_of

MAX_CASES = 100_000


@dataclass(frozen=True)
class OpSweep:
    """One op of a sweep."""

    op: OpInfo
    sweep: Sweep

    @property
    def sizes(self) -> Sizes:
        if self.op.size_kind is SizeKind.NONE:
            return sizes_of(["1"], self.op.name)
        return self.sweep.sizes or sizes_of(self.op.default_sizes, f"{self.op.name}'s own sizes")

    @property
    def dtypes(self) -> list[str]:
        if self.op.fixed_dtype:
            return [self.op.fixed_dtype]
        asked = dict.fromkeys(word.text for word in self.sweep.dtypes) or ["float32"]
        return [dtype for dtype in asked if dtype in dtypes_of(self.op)]

    @property
    def named_impls(self) -> list[str]:
        """Those of the op's impls, on any backend, that the sweep names."""
        known = {fold(impl.name): impl.name for impl in self.op.impls}
        asked = dict.fromkeys(fold(word.text) for word in self.sweep.impls)
        return [known[name] for name in asked if name in known]

    def impls(self, backend: str, required: bool) -> list[ImplInfo]:
        """One that a named backend lacks stays in, for the worker to skip with its reason."""
        own = {impl.name: impl for impl in self.op.impls if impl.backend == backend}
        if not own and not required:
            return []
        if self.sweep.impls and not self.op.fixed_impl:
            names = [name for name in self.named_impls if required or name in own]
            return [own.get(name, ImplInfo(backend, name, False)) for name in names]
        absent = ImplInfo(backend, "library" if backend == "cpu" else "kernel", False)
        return [impl for impl in own.values() if impl.default] or [absent]


@dataclass(frozen=True)
class _Target:
    impl: ImplInfo
    api: str | None
    required: bool
    axes: list[ParamAxis]


def dtypes_of(op: OpInfo) -> tuple[str, ...]:
    if op.fixed_dtype:
        return (op.fixed_dtype,)
    dtypes = tuple(dtype for dtype in ITEM_BYTES if dtype != "tf32") if op.source else FLOAT_DTYPES
    return (*dtypes, "tf32") if op.size_kind is SizeKind.PRODUCT else dtypes


def expand(parts: Sequence[OpSweep]) -> list[PlannedCase]:
    """Counts before it builds, so that a vast sweep is refused at once."""
    total = 0
    counted = []
    for part in parts:
        targets = list(_targets(part))
        variants = sum(math.prod(map(len, target.axes)) for target in targets)
        total += variants * len(part.dtypes) * part.sizes.length
        if total > MAX_CASES:
            raise refusal(
                part.sweep.where,
                f"This sweep takes the run past {MAX_CASES:,} cases, to {total:,} or more. "
                "Use fewer sizes, params or backends (`auto` counts as four), or split the run.",
            )
        if variants:
            counted.append((part, targets))
    return collapsed(case for part, targets in counted for case in _cases(part, targets))


def _targets(part: OpSweep) -> Iterator[_Target]:
    for name in dict.fromkeys(word.text for word in part.sweep.backends) or [AUTO]:
        required = name != AUTO
        for backend in [API_BACKENDS.get(name, name)] if required else BACKENDS:
            for impl in part.impls(backend, required):
                axes = param_axes(part.op, impl, part.sweep.params)
                yield _Target(impl, name if name in API_BACKENDS else None, required, axes)


def _cases(part: OpSweep, targets: list[_Target]) -> Iterator[PlannedCase]:
    op, sweep = part.op, part.sweep
    devices = tuple(dict.fromkeys(word.text for word in sweep.devices)) or (BEST,)
    shapes = [(dtype, shape_for(size, op, dtype)) for dtype in part.dtypes for size in part.sizes]
    for (dtype, shape), target in itertools.product(shapes, targets):
        for settings in itertools.product(*target.axes):
            params = tuple(sorted(itertools.chain(*settings), key=lambda pair: pair[0]))
            seed = dict(params).get(SEED.name)
            yield PlannedCase(
                case=Case(
                    op.name, target.impl.backend, target.impl.name, dtype, shape, params, op.source
                ),
                family=op.family,
                size_bytes=operand_bytes(shape, op, dtype),
                seed=seed if isinstance(seed, int) else int(SEED.default),
                api=target.api,
                required=target.required,
                devices=devices,
                rounds=sweep.rounds,
                timeout_s=sweep.timeout,
                budget_s=sweep.budget,
            )
