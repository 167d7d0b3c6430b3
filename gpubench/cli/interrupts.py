"""Ctrl-C and SIGTERM unwind a command, so that it ends its workers and closes its files."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import typer

from gpubench.errors import ExitCode
from gpubench.render.console import print_error

_ENDINGS: dict[int, ExitCode] = {
    signal.SIGINT: ExitCode.INTERRUPTED,
    signal.SIGTERM: ExitCode.TERMINATED,
}


class _Signalled(KeyboardInterrupt):
    """Python ends itself by SIGINT once a plain KeyboardInterrupt has passed through an `exec`."""


@dataclass
class Interruption:
    advice: Callable[[], str] = str  # what to tell the user, should it come


@contextmanager
def interruptible() -> Iterator[Interruption]:
    interruption = Interruption()
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        raise _Signalled

    previous = {number: signal.signal(number, unwind) for number in _ENDINGS}
    try:
        yield interruption
    except (KeyboardInterrupt, Exception):
        # An import of a compiled module may turn the interrupt into an error of its own.
        if not received:
            raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        code = _ENDINGS[received[0]]
        print_error(f"{code.name.capitalize()}. {interruption.advice()}".strip())
        raise typer.Exit(code)
