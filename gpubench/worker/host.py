"""What on the host bears on a time: libraries, BLAS, threads and power."""

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import psutil
import threadpoolctl

from gpubench.model import Result
from gpubench.version import __version__


def with_host(result: Result, backend_versions: Mapping[str, str]) -> Result:
    versions = {"gpubench": __version__, "python": platform.python_version()}
    versions |= {"numpy": np.__version__, **backend_versions}
    if triton := sys.modules.get("triton"):
        versions["triton"] = triton.__version__
    blas, threads = _blas()
    return replace(
        result,
        versions=" ".join(f"{name}={version}" for name, version in versions.items()),
        blas=blas,
        threads=threads,
        on_battery=_on_battery(),
    )


@cache
def _blas() -> tuple[str, int | None]:
    for library in threadpoolctl.threadpool_info():
        if library["user_api"] == "blas":
            return f"{library['internal_api']} {library['version']}", library["num_threads"]
    # Apple's Accelerate does not show itself to threadpoolctl.
    return np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"], None


def _on_battery() -> bool:
    with suppress(AttributeError, OSError):
        battery = psutil.sensors_battery()
        return battery is not None and battery.power_plugged is False
    return False
