"""The config's JSON Schema. `python -m gpubench.plan.schema` updates the shipped copy."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from gpubench.model import Param
from gpubench.plan.catalog import builtin_ops, op_names
from gpubench.plan.config import Config, Match, Schema, one_or_list
from gpubench.plan.starter import SCHEMA


class _ForEditors(GenerateJsonSchema):
    """Leaves out the titles and defaults that describe our models rather than the file."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])


def schema_text() -> str:
    schema = Config.model_json_schema(schema_generator=_ForEditors)
    parts = schema["$defs"]
    top, sweep = schema["properties"], parts["Sweep"]["properties"]
    ops = builtin_ops().values()
    params = {param.name: _param_schema(param) for op in ops for param in op.params}
    op = {"type": "string", "examples": op_names(ops)}

    # A sweep's keys are defined once, for it, the top and a match (there in the singular).
    keys = sweep | params | {"ops": one_or_list(op, sweep["ops"]["description"])}
    parts |= keys
    links = {key: {"$ref": f"#/$defs/{key}"} for key in keys}
    top |= links
    sweep |= links
    singulars = {plural: name for name, plural in Match.aliases.items() if name != "shape"}
    parts["Match"]["properties"] = {
        singulars.get(key, key): links.get(key, value)
        for key, value in (parts["Match"]["properties"] | params).items()
    }

    # One value may stand for a list, and a percentage for `thresholds`.
    thresholds = parts["Thresholds"]["properties"]
    for section, key in ((top, "sweeps"), (thresholds, "rules")):
        section[key] = {"anyOf": [section[key], section[key]["items"]]}
    top["thresholds"] = {"anyOf": [top["thresholds"], thresholds["default"]]}
    return json.dumps({"$schema": _ForEditors.schema_dialect, **schema}, indent=2) + "\n"


def _param_schema(param: Param) -> Schema:
    value: Schema = {"type": "boolean" if isinstance(param.default, bool) else ["number", "string"]}
    if param.choices:
        value = {"enum": list(param.choices)}
    return one_or_list(value, f"A param; `gpubench list` says of which ops. {param.help}".strip())


if __name__ == "__main__":
    (Path(__file__).parent / SCHEMA).write_text(schema_text(), encoding="utf-8", newline="\n")
