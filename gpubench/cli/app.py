"""The table of commands, and the one place where a failure becomes a message and an exit code."""

import atexit
import gc
import os
import sys
import traceback
from typing import Annotated

import typer

from gpubench.cli.compare import compare
from gpubench.cli.devices import devices
from gpubench.cli.export import export
from gpubench.cli.fleet import fleet
from gpubench.cli.init import init
from gpubench.cli.list import list_ops
from gpubench.cli.profile import profile
from gpubench.cli.report import report
from gpubench.cli.run import run
from gpubench.cli.show import show
from gpubench.cli.verify import verify
from gpubench.errors import ExitCode, GpubenchError
from gpubench.render.console import print_error
from gpubench.version import __version__

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(run)
app.command()(devices)
app.command("list")(list_ops)
app.command()(init)
app.command()(verify)
app.command()(show)
app.command()(compare)
# Options after the script's name are the script's own.
app.command(context_settings={"allow_interspersed_args": False})(profile)
app.command()(report)
app.command()(export)
app.command()(fleet)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpubench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Benchmark, check and gate GPU kernels on CUDA, OpenCL, WebGPU and the CPU."""


def main() -> None:
    atexit.register(gc.freeze)  # spares the collections of pandas's objects as Python shuts down
    try:
        app(prog_name="gpubench")
    except GpubenchError as error:
        print_error(str(error))
        sys.exit(error.exit_code)
    except Exception as error:
        # Python's own exit code, 1, would read as a regression.
        if os.environ.get("GPUBENCH_DEBUG"):
            traceback.print_exc()
        print_error(
            f"Internal error: {type(error).__name__}: {error}\n"
            "Run again with GPUBENCH_DEBUG=1 for the traceback, and please report it."
        )
        sys.exit(ExitCode.INCOMPLETE)
