"""The one reader of configs, whether a file, a preset or Python values."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpubench.errors import InputError
from gpubench.plan import presets
from gpubench.plan.config import Config
from gpubench.plan.document import from_python
from gpubench.plan.names import fold, listed, nearest, quoted
from gpubench.plan.yaml_reader import parse_yaml, read_yaml

ConfigSource = str | Path | Mapping[str, object]


@dataclass(frozen=True)
class Loaded:
    config: Config
    folder: Path  # from which its op files are found
    name: str = ""  # the preset's, or the file's without its suffix


def load_config(source: ConfigSource) -> Loaded:
    if isinstance(source, Mapping):
        return Loaded(Config.model_validate(from_python(source)), Path.cwd())
    path = Path(os.path.expanduser(source))  # noqa: PTH111, as Path's raises on an unknown user
    # A folder of results may well have a preset's name.
    if (name := fold(str(source))) in presets.NAMES and not path.is_file():
        node = parse_yaml(presets.text(name), f"preset {name}")
        return Loaded(Config.model_validate(node), Path.cwd(), name)
    if source == "" or not os.path.lexists(path):
        raise InputError(f"No config file or preset is named {quoted(str(source))}. {_hint(path)}")
    if path.suffix.lower() in (".py", ".csv"):
        raise InputError(
            f"{source} is not a YAML config. Run an op of your own with --op FILE.py:NAME, "
            "and read a profile with `gpubench show`."
        )
    return Loaded(Config.model_validate(read_yaml(path, str(source))), path.parent, path.stem)


def _hint(path: Path) -> str:
    files = [str(file) for file in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []  # noqa: PTH112
    if close := nearest(str(path), [*files, *presets.NAMES]):
        return f"Did you mean {quoted(close)}?"
    return f"The presets are {listed(presets.NAMES)}. To run one op, use --op NAME."
