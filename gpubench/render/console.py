"""Consoles on which users' text stays text, in any locale."""

import codecs
import io
import re
import sys

from rich.console import Console
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# One character for one, so that columns stay aligned.
_ASCII = {"µ": "u", "×": "x", "…": "~", "±": "~", "·": "-", "–": "-", "−": "-", "→": ">"}


def _nearest_ascii(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    characters = error.object[error.start : error.end]
    return "".join(_ASCII.get(character, "?") for character in characters), error.end


codecs.register_error("gpubench-ascii", _nearest_ascii)


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a terminal acts on none."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plain(text: object, style: str = "") -> Text:
    """Users' text, safe to put anywhere that rich would read markup."""
    return Text(printable(text), style=style)


def console(*, stderr: bool = False) -> Console:
    """Stdout is for data; stderr is for progress, warnings and errors."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="gpubench-ascii")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_warning(message: str) -> None:
    console(stderr=True).print(Text("warning: ", "yellow") + plain(message), soft_wrap=True)


def print_error(message: str) -> None:
    console(stderr=True).print(Text("error: ", "bold red") + plain(message), soft_wrap=True)
