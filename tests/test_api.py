import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import gpubench
from tests.cli_runner import environment
from tests.runner.rigs import write_config

TINY = {"backends": "cpu", "budget": "1ms", "cache": "warm"}


def timings(*seconds):
    return pd.DataFrame({"case": "mine", "device": "H100", "status": "ok", "time_s": seconds})


def test_keywords_run_quietly_in_a_thread_and_leave_no_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor() as pool:
        frame = pool.submit(gpubench.run, ops="add", sizes=[8, (3, 5)], **TINY).result()
    assert frame[["shape", "status"]].values.tolist() == [["8", "ok"], ["3x5", "ok"]]
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])


def test_keywords_narrow_a_config_and_load_gives_back_every_row(tmp_path):
    config, profile = write_config(tmp_path, ops="[add, copy]"), tmp_path / "r.csv"
    frame = gpubench.run(config, op="copy", sizes=[(2, 2), "1TB"], output=profile)
    assert frame[["op", "status"]].values.tolist() == [["copy", "ok"], ["copy", "skipped"]]
    assert frame["samples_s"][0]
    pd.testing.assert_frame_equal(gpubench.load(profile), frame)
    for same in (frame, pd.read_csv(profile)):
        assert gpubench.compare(profile, same)["change"].tolist() == [pytest.approx(0)]


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import gpubench\nprint(len(gpubench.run(ops='add', sizes=8, **{TINY})))")
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True)
    assert (done.stdout.strip(), done.stderr) == (b"1", b"")


def test_compare_takes_anyones_frames_and_gives_a_verdict_a_case():
    before, after = timings(1, 1.001, 0.999), timings(1.25, 1.251, 1.249)
    (slower,) = gpubench.compare(before, after).itertuples()
    assert (slower.verdict, slower.change, slower.exit_code) == ("slower", pytest.approx(0.25), 1)
    assert not gpubench.compare(before, after, threshold="30%")["exit_code"].any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gpubench.run(ops="matmull"), "matmul"),
        (lambda: gpubench.run("quick", cache="warm"), "cache="),
        (lambda: gpubench.run(ops="add", devices="nonesuch", **TINY), "nonesuch"),
        (lambda: gpubench.compare(timings(), timings(1)), "Nothing was compared"),
        (lambda: gpubench.compare(timings(1), timings(1)[["case"]]), "The candidate"),
        (lambda: gpubench.compare(timings(1), timings(1), threshold=5), "ambiguous"),
    ],
)
def test_what_cannot_be_done_raises_the_one_error(call, cause):
    with pytest.raises(gpubench.GpubenchError, match=cause):
        call()
