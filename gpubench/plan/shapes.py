"""The one shape that a size has for an op."""

import math

from gpubench.model import ITEM_BYTES, OpInfo, Shape, SizeKind
from gpubench.plan.document import refusal
from gpubench.plan.names import quoted
from gpubench.plan.sizes import Size

NUMBER_MEANS = {
    SizeKind.ELEMENTS: "elements",
    SizeKind.SIDE: "the side",
    SizeKind.PRODUCT: "the side",
    SizeKind.BYTES: "bytes",
    SizeKind.MATRICES: "matrices",
}
_RANKS = {
    SizeKind.SIDE: (2,),
    SizeKind.PRODUCT: (3,),
    SizeKind.BYTES: (1,),
    SizeKind.MATRICES: (1,),
}


def shape_for(size: Size, op: OpInfo, dtype: str) -> Shape:
    shape = fitted_shape(size, op, dtype)
    if shape is not None:
        return shape
    text = quoted(size.word.text)
    if size.in_bytes:
        least = operand_bytes((1, 1, 1), op, dtype)
        raise refusal(size.word.where, f"{text} is too small: {op.name} needs {least}B or more.")
    raise refusal(
        size.word.where, f"{op.name} cannot take the size {text}. It takes {size_forms(op)}."
    )


def fitted_shape(size: Size, op: OpInfo, dtype: str) -> Shape | None:
    """The shape, or None where the op takes no such size."""
    if op.size_kind is SizeKind.NONE:
        return (1,)
    sides, ranks = size.sides, _ranks(op)
    if size.in_bytes:
        return _largest_within(sides[0], op, dtype)
    if not ranks or len(sides) in ranks:
        return sides
    if len(sides) == 1 and op.size_kind is not SizeKind.ELEMENTS:
        return sides * min(ranks)
    if len(sides) == 2 and 1 in ranks:
        return (math.prod(sides),)
    if len(sides) == 2 and sides[0] == sides[1]:
        return sides[:1] * min(ranks)
    return None


def operand_bytes(shape: Shape, op: OpInfo, dtype: str) -> int:
    """The bytes of the largest operand."""
    if op.size_kind is SizeKind.PRODUCT:
        return math.prod(sorted(shape)[1:]) * ITEM_BYTES[dtype]
    return math.prod(shape) * ITEM_BYTES[dtype] * (4 if op.size_kind is SizeKind.MATRICES else 1)


def size_forms(op: OpInfo) -> str:
    forms = {1: "N", 2: "RxC", 3: "MxNxK"}
    shapes = [forms.get(rank, f"a shape of {rank} sides") for rank in _ranks(op)]
    if op.size_kind in (SizeKind.SIDE, SizeKind.PRODUCT):
        shapes.insert(0, "N")
    if "RxC" not in shapes:
        shapes.append("NxN")
    return f"{', '.join(shapes)} or bytes, such as 1MB"


def _ranks(op: OpInfo) -> tuple[int, ...]:
    return _RANKS.get(op.size_kind, op.ranks)


def _largest_within(nbytes: int, op: OpInfo, dtype: str) -> Shape | None:
    rank = min(_ranks(op), default=1)
    count = nbytes // operand_bytes((1,) * rank, op, dtype)
    degree = 2 if op.size_kind is SizeKind.PRODUCT else rank
    side = count if degree == 1 else round(count ** (1 / degree))
    if side**degree > count:
        side -= 1
    return (side,) * rank if side else None
