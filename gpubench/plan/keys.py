"""A case's key, read back."""

import re

from gpubench.errors import InputError
from gpubench.model import Case, Scalar, format_scalar
from gpubench.plan.names import quoted

_KEY = re.compile(
    r"([^/]+)/([^/]+)/([^/]+)/([^/]+)/([0-9]{1,30}(?:x[0-9]{1,30})*)((?:/[^/=]+=[^/]*)*)"
)


def parse_key(key: str) -> Case:
    """The case that a key names. Its names are not checked, and it has no `source`."""
    match = _KEY.fullmatch(key.strip())
    if not match:
        raise InputError(
            f"{quoted(key)} is not a case key. A key is op/backend/impl/dtype/shape, then any "
            "settings, such as add/cuda/kernel/float32/1000/cache=warm."
        )
    op, backend, impl, dtype, shape, settings = match.groups()
    pairs = sorted(setting.partition("=")[::2] for setting in settings.split("/")[1:])
    params = tuple((name, _scalar(text)) for name, text in pairs)
    return Case(op, backend, impl, dtype, tuple(map(int, shape.split("x"))), params)


def _scalar(text: str) -> Scalar:
    if text in ("true", "false"):
        return text == "true"
    for kind in (int, float):
        try:
            value = kind(text)
        except ValueError:
            continue
        if format_scalar(value) == text:
            return value
    return text
