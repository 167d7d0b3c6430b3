"""Plans from a config's text, with users' ops described in place of a worker."""

from pathlib import Path

import pytest

from gpubench.errors import InputError
from gpubench.model import CACHE, DATA, SEED, ImplInfo, OpInfo, Param, SizeKind
from gpubench.plan.sweep import Selection, make_plan

USER_IMPLS = (
    ImplInfo("cpu", "library", True),
    ImplInfo("opencl", "plain", True),
    ImplInfo("opencl", "tiled", True, {"TILE": (8, 16)}),
)


def describe(sources):
    return [
        OpInfo(
            name=(name := source.rpartition(":")[2]),
            family=name,
            summary="",
            size_kind=SizeKind.ELEMENTS,
            default_sizes=("64",),
            params=(Param("gain", 2.0), CACHE, DATA, SEED),
            impls=USER_IMPLS,
            source=source,
        )
        for source in sources
    ]


def plan(config=None, **flags):
    """Text or bytes with a line end are saved as c.yaml in the working directory."""
    if isinstance(config, str) and "\n" in config:
        config = config.encode()
    if isinstance(config, bytes):
        Path("c.yaml").write_bytes(config)
        config = "c.yaml"
    return make_plan(config, Selection(**flags), describe)


def keys(config=None, **flags):
    return [each.case.key for each in plan(config, **flags).cases]


def refusal(config=None, **flags):
    with pytest.raises(InputError) as caught:
        plan(config, **flags)
    return str(caught.value)
