import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from gpubench.render import progress

KEY = "matmul/cuda/library/float32/4096x4096x4096/alpha=2/beta=1/layout=column/[red]"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_current_case_and_the_time_left_are_shown(monkeypatch, is_terminal):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    console = Console(
        file=io.StringIO(), width=80, force_interactive=is_terminal, force_terminal=is_terminal
    )
    with progress.RunProgress(console) as bar:
        bar.expect(5)
        clock.now = 20.0
        bar.advance()
        bar.show(KEY)
    shown = console.file.getvalue()
    assert "1/5, 01:20 left" in shown
    assert KEY[:35] in shown
    assert ("\x1b" in shown) == is_terminal
