"""The rows that tell from which size a GPU pays off: the CPU's, and the trips there and back."""

from collections.abc import Iterator, Sequence

from gpubench.model import OpInfo, SizeKind
from gpubench.plan.cases import PlannedCase, collapsed
from gpubench.plan.catalog import builtin_ops
from gpubench.plan.checks import check_op_names
from gpubench.plan.document import Node, Word
from gpubench.plan.expand import OpSweep, expand
from gpubench.plan.names import listed
from gpubench.plan.quantities import LARGEST
from gpubench.plan.shapes import operand_bytes, shape_for
from gpubench.plan.sizes import sizes_of

_WHERE = "--breakeven"
_SMALLEST = 4  # the result of a sum
_FIRST_RUNG = 1024  # below this a transfer is all latency


def with_breakeven(cases: list[PlannedCase], parts: Sequence[OpSweep]) -> list[PlannedCase]:
    computing = [
        part for part in parts if part.op.size_kind is not SizeKind.BYTES and _runs_on_cpu(part.op)
    ]
    transfers = list(_transfer_sweeps(computing))
    check_op_names([*parts, *transfers])
    links = {each.case.backend for each in cases} - {"cpu"}
    trips = [each for each in expand(transfers) if each.case.backend in links]
    return collapsed(cases + expand(list(_cpu_sweeps(computing))) + trips)


def breakeven_notes(parts: Sequence[OpSweep]) -> Iterator[str]:
    if ops := listed(part.op.name for part in parts if not _runs_on_cpu(part.op)):
        yield f"No break-even, having no cpu impl: {ops}."


def _runs_on_cpu(op: OpInfo) -> bool:
    return any(impl.backend == "cpu" for impl in op.impls)


def _cpu_sweeps(parts: Sequence[OpSweep]) -> Iterator[OpSweep]:
    for part in parts:
        dtypes = tuple(Word(dtype, _WHERE) for dtype in part.dtypes if dtype != "tf32")
        if dtypes:
            cpu = (Word("cpu", _WHERE),)
            yield OpSweep(
                part.op, part.sweep.changed(backends=cpu, devices=(), impls=(), dtypes=dtypes)
            )


def _transfer_sweeps(parts: Sequence[OpSweep]) -> Iterator[OpSweep]:
    for part in parts:
        operands = [
            operand_bytes(shape_for(size, part.op, dtype), part.op, dtype)
            for dtype in part.dtypes
            for size in part.sizes
        ]
        if operands:
            sweep = part.sweep.changed(
                sizes=sizes_of(_ladder(_most_inputs(part.op) * max(operands)), _WHERE),
                params={"host_memory": Node("pageable", _WHERE)},
            )
            yield from (OpSweep(builtin_ops()[name], sweep) for name in ("upload", "download"))


def _most_inputs(op: OpInfo) -> int:
    """Only a worker knows an op's arrays. A product with β reads three, as a user's op may."""
    return 3 if op.source or op.size_kind is SizeKind.PRODUCT else 2


def _ladder(largest: int) -> list[str]:
    """The same rungs for every op, so that ops share their transfers."""
    rungs = [_SMALLEST, _FIRST_RUNG]
    while rungs[-1] < min(largest, LARGEST):
        rungs.append(rungs[-1] * (2 if 2 * rungs[-1] >= largest else 4))
    return [str(rung) for rung in rungs]
