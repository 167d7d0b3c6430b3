"""The presets, the examples, the schema, and the config that every version must read."""

import re
from dataclasses import astuple
from itertools import product
from pathlib import Path

import pytest

from gpubench.plan import presets
from gpubench.plan.catalog import builtin_ops
from gpubench.plan.schema import schema_text
from tests.cli_runner import ROOT
from tests.planning import SHIPPED_SCHEMA, VALIDATOR, keys, plan, schema_errors

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_format_1_config_plans_as_it_always_has():
    lines = [
        f"{each.case.key} {each.api} {','.join(each.devices)} {each.rounds} {each.timeout_s} "
        f"{each.budget_s} {astuple(each.limits)}"
        for each in plan(FIXTURES / "format1.yaml").cases
    ]
    assert sorted(lines) == (FIXTURES / "format1.txt").read_text().splitlines()
    assert schema_errors((FIXTURES / "format1.yaml").read_text()) == []


def test_the_shipped_schema_is_in_step():
    assert schema_text() == SHIPPED_SCHEMA, "Run `python -m gpubench.plan.schema`."
    VALIDATOR.check_schema(VALIDATOR.schema)


@pytest.mark.parametrize(
    "text",
    [
        "sizes: []",
        "rounds: [1]",
        "sweeps: [{cache: hot}]",
        "thresholds: {default: 5}",
        "thresholds: {rule_s: []}",
    ],
)
def test_the_schema_shows_an_editor_what_is_wrong(text):
    assert schema_errors(text)


def test_every_preset_file_is_listed():
    files = (ROOT / "gpubench" / "plan" / "presets").glob("*.yaml")
    assert {file.stem for file in files} == set(presets.NAMES)


@pytest.mark.parametrize("name", presets.NAMES)
def test_a_preset_plans_without_notes_and_fits_the_schema(name):
    assert plan(name).notes == []
    assert schema_errors(presets.text(name)) == []


@pytest.mark.parametrize("name", ["quick", "acceptance"])
def test_the_lines_that_a_preset_has_commented_out_work(name):
    Path("my_ops.py").touch()
    text = re.sub(r"(?m)^( *)# (?= *(- |[a-z]+:))", r"\1", presets.text(name))
    assert any(each.limits.min_gb_per_s for each in plan(text).cases)


def test_full_has_every_op_and_acceptance_every_device():
    assert {each.case.op for each in plan("full").cases} == set(builtin_ops())
    assert {each.devices for each in plan("acceptance").cases} == {("all",)}


def test_breakeven_has_the_rows_for_its_answer():
    cases = [each.case for each in plan("breakeven").cases]
    computed = {(case.backend, case.impl, case.dtype) for case in cases if case.dtype != "uint8"}
    assert computed == set(product(["cpu", "cuda"], ["library"], ["float32", "float64"]))
    trips = {(case.op, case.params) for case in cases if case.dtype == "uint8"}
    assert trips == {(op, (("host_memory", "pageable"),)) for op in ("upload", "download")}


def test_classic_is_the_workloads_that_people_know():
    floats = ("add", "multiply", "transpose", "subtract", "scale", "sum")
    assert {key.replace("/cpu/library/", " ") for key in keys("classic", backends=["cpu"])} == {
        "matmul float32/100x100x100",
        "matmul float32/4x3x5/data=integers/layout=column",
        *(f"{op} float32/100x100" for op in floats),
        *(f"logical_{gate} uint32/100x100" for gate in ("and", "or", "xor", "not")),
        "inverse2x2 float32/10000",
        "alloc uint8/1048576/count=256",
        "roundtrip uint8/1048576/count=256",
        "roundtrip uint8/134217728/count=2",
    }


@pytest.mark.parametrize(("name", "count"), [("cache", 12), ("dtypes", 10), ("floors", 2)])
def test_a_worked_example_plans(name, count):
    path = ROOT / "configs" / f"{name}.yaml"
    assert len(keys(path, backends=["cpu"])) == count
    assert schema_errors(path.read_text()) == []
