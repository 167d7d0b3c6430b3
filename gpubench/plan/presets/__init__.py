"""The configs that come with gpubench. The first line of each says what it is for."""

from importlib.resources import files

from gpubench.plan.names import choose

DEFAULT = "quick"
NAMES = ("quick", "full", "gemm", "bandwidth", "transfer", "classic", "breakeven", "acceptance")


def text(name: str) -> str:
    return (files(__name__) / f"{choose(name, 'preset', NAMES)}.yaml").read_text(encoding="utf-8")


def summary(name: str) -> str:
    return text(name).splitlines()[0].removeprefix("# ")
