"""The values that a sweep gives to the params of an op and of its impls."""

from collections.abc import Mapping
from functools import partial

from gpubench.errors import InputError
from gpubench.model import ImplInfo, OpInfo, Param, Scalar, format_scalar
from gpubench.plan.document import Node, refusal
from gpubench.plan.names import choose, fold, quoted
from gpubench.plan.quantities import LARGEST, parse_integer, parse_number

_TRUTHS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}

# An entry for each value of a param. It is empty for a default, which a case does not carry.
ParamAxis = list[tuple[tuple[str, Scalar], ...]]


def param_names(op: OpInfo) -> list[str]:
    return [param.name for param in op.params] + [name for impl in op.impls for name in impl.params]


def param_axes(op: OpInfo, impl: ImplInfo, given: Mapping[str, Node]) -> list[ParamAxis]:
    axes: list[ParamAxis] = []
    for param in op.params:
        if node := given.get(fold(param.name)):
            values = read_values(node, param)
            axes.append([() if each == param.default else ((param.name, each),) for each in values])
    for name, own in impl.params.items():
        node = given.get(fold(name))
        values = _impl_values(node, name, own) if node else list(own)
        axes.append([((name, each),) for each in values])
    return axes


def read_values(node: Node, param: Param) -> list[Scalar]:
    words = node.words(f"{param.name}: {format_scalar(param.default)}")
    if isinstance(node.value, str) and any(word.glued and word.text[0].isdigit() for word in words):
        raise refusal(
            node.where,
            f"Is {quoted(node.value)} a list, or one number? Write a number without commas "
            "(2.5, 1000), and a list in brackets.",
        )
    return list(dict.fromkeys(word.read(partial(_parse_value, param=param)) for word in words))


def _impl_values(node: Node, name: str, own: tuple[Scalar, ...]) -> list[Scalar]:
    """The impl's own values show the param's type, but a sweep may go beyond them."""
    kinds = {type(value) for value in own}
    if kinds == {int, float}:
        return read_values(node, Param(name, float(own[0])))
    return read_values(node, Param(name, own[0], own if len(kinds) > 1 else ()))


def _parse_value(text: str, param: Param) -> Scalar:
    if isinstance(param.default, bool):
        if fold(text) not in _TRUTHS:
            raise InputError(f"{param.name} is true or false, not {quoted(text)}.")
        return _TRUTHS[fold(text)]
    if param.choices:
        choices = {format_scalar(choice): choice for choice in param.choices}
        return choices[choose(text, param.name, choices)]
    if isinstance(param.default, int):
        return parse_integer(text, -LARGEST if param.minimum is None else param.minimum)
    if isinstance(param.default, float):
        return parse_number(text)
    if "/" in text or not text.isprintable():
        raise InputError(f"{quoted(text)} cannot be part of a case key. Use plain text without /.")
    return text
