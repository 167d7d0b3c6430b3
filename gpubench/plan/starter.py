"""A config to start from, with the schema beside it so that editors need no network."""

from importlib.resources import files
from pathlib import Path

from gpubench.errors import InputError
from gpubench.plan import presets

SCHEMA = "gpubench.schema.json"


def write_starter(preset: str, path: Path, *, force: bool) -> list[str]:
    """Returns warnings."""
    config = f"# yaml-language-server: $schema=./{SCHEMA}\n{presets.text(preset)}"
    schema = (files("gpubench.plan") / SCHEMA).read_bytes()
    beside = path.parent / SCHEMA
    if path == beside:
        raise InputError(f"{SCHEMA} is the name of the config's schema. Choose another with -o.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _write(path, config.encode(), force):
            raise InputError(f"{path} exists. Choose another name with -o, or add --force.")
        if _write(beside, schema, force) or beside.read_bytes() == schema:
            return []
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or path}: {error.strerror}.") from None
    return [f"{beside} differs from this version's, and was kept. --force replaces it."]


def _write(path: Path, content: bytes, force: bool) -> bool:
    try:
        with path.open("wb" if force else "xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True
