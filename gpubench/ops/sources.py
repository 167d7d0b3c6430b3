"""Reads kernel files, however they were saved, with their headers and templates worked in."""

import json
import re
from functools import cache
from pathlib import Path

from gpubench.model import Scalar

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)".*$', re.MULTILINE)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once.*$", re.MULTILINE)


@cache
def source_text(file: Path, entry: str, dtype: str, defines: tuple[tuple[str, Scalar], ...]) -> str:
    if file.suffix != ".j2":
        return _with_headers(file, set(), ())
    # WGSL has no preprocessor and no way to ask for unrolling.
    import jinja2

    template = jinja2.Template(
        _read(file), trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    rendered: str = template.render(dict(defines), dtype=dtype, entry=entry)
    return rendered


def with_its_headers(file: Path) -> set[Path]:
    files: set[Path] = set()
    _with_headers(file, files, ())
    return files


def _with_headers(file: Path, seen: set[Path], including: tuple[Path, ...]) -> str:
    """Compilers cache by the text that they are given, and would miss an edit to a header."""
    text, once = _ONCE.subn("", _read(file))
    if file in including or (once and file in seen):
        return ""
    seen.add(file)

    def header(match: re.Match[str]) -> str:
        path = (file.parent / match[1]).resolve()
        if not path.is_file():
            return match[0]
        inner = _with_headers(path, seen, (*including, file))
        next_line = text.count("\n", 0, match.start()) + 2
        return f"#line 1 {_quoted(path)}\n{inner}\n#line {next_line} {_quoted(file)}"

    return _INCLUDE.sub(header, text)


def _quoted(file: Path) -> str:
    return json.dumps(str(file), ensure_ascii=False)


def _read(file: Path) -> str:
    raw = file.read_bytes()
    wide = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
    return re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig", "replace"))
