"""Kernel names as their authors wrote them."""

import ctypes
import functools
from typing import Any


def readable_name(symbol: str) -> str:
    """Without return type and parameters. Template arguments stay: they tell kernels apart."""
    name = _demangle(symbol)
    if name is None:
        return symbol or "(unnamed kernel)"
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    return _without_parameters(name)


def _without_parameters(name: str) -> str:
    depth = 0
    for index in reversed(range(len(name))):
        depth += (name[index] == ")") - (name[index] == "(")
        if depth == 0:
            return name[:index] if name[index] == "(" else name
    return name


@functools.cache
def _cxx_runtime() -> Any:
    try:
        runtime = ctypes.CDLL("libstdc++.so.6")  # CUPTI needs it too
    except OSError:
        return None
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    return runtime


def _demangle(symbol: str) -> str | None:
    # Without the prefix, a kernel named `f` would be read as the type `float`.
    if not symbol.startswith("_Z") or (runtime := _cxx_runtime()) is None:
        return None
    text = runtime.__cxa_demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not text:
        return None
    name = ctypes.string_at(text).decode(errors="replace")
    runtime.free(ctypes.c_void_p(text))
    return name
