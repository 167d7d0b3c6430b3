"""The command line: a file a command, and the only place that prints errors or exits."""

from gpubench.cli.app import main

__all__ = ["main"]
