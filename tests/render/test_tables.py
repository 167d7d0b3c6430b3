import re

import pytest

from gpubench.model import BACKENDS, Flag
from gpubench.render.phrases import flag_meaning
from gpubench.spec import MODULES
from tests.hierarchies import probe_rows
from tests.profiles import row
from tests.render.printing import printed, words

A100 = {"device": "NVIDIA A100", "device_id": "GPU-other"}


def test_a_case_is_one_line_and_its_ratio_is_of_the_times_shown():
    peak = {"peak_gflop_per_s": 66_900, "peak_source": "132 SMs at 1,980 MHz"}
    rows = [row("matmul", "cpu", "4096x4096x4096", 1.5, wall_s=1.5)]
    for backend, time in zip(BACKENDS[1:], (3.384e-3, 2.676e-3, 4.63e-3), strict=True):
        rows.append(row("matmul", backend, "4096x4096x4096", time, wall_s=9, **peak))
    lines = [words(line) for line in printed(rows).splitlines()]
    start = lines.index("size backend impl time noise TFLOP/s of peak vs fastest")
    assert lines[start + 2 : start + 6] == [
        "4096^3 opencl kernel 2.68 ms ±0.4% 51.4 77% 1.00×",
        "cuda kernel 3.38 ms ±0.4% 40.6 61% 1.26×",
        "webgpu kernel 4.63 ms ±0.4% 29.7 44% 1.73×",
        "cpu library 1.50 s ±0.4% 0.092 560×",
    ]
    assert "The GPU times leave out transfers" in " ".join(lines)
    assert lines[-1] == "opencl is the fastest: 1.26× as fast as cuda."
    text = words(printed(rows, details=True))
    assert "on NVIDIA H100 80GB HBM3 float32 51.4 TFLOP/s 77% of peak" in text
    assert "Peaks are from 132 SMs at 1,980 MHz." in text


def test_the_conclusion_counts_clear_wins_only():
    times = {1: (1, 2), 2: (1, 3), 3: (2, 1), 4: (1, 1.01)}
    rows = [
        row(backend=backend, shape=size, time_s=time * 1e-5)
        for size, pair in times.items()
        for backend, time in zip(("cuda", "opencl"), pair, strict=True)
    ]
    assert words(printed(rows)).endswith(
        "cuda is the fastest in 2 of 4 comparisons, opencl in 1; 1 too close to call."
    )
    assert words(printed(rows[-2:])).endswith("its lead over opencl may be noise.")


@pytest.mark.parametrize(
    ("clock", "shown"),
    [(2655, "80% of peak, 93% at 2,655 MHz"), (3105, "80% of peak"), (210, "80% of peak")],
)
def test_a_best_rate_is_also_a_share_of_the_peak_at_the_measured_clock(clock, shown):
    peak = {"peak_gflop_per_s": 101745, "peak_source": "NVML: 16384 cores at 3105 MHz"}
    product = row("matmul", shape="4096x4096x4096", time_s=1.695e-3, sm_clock_mhz=clock, **peak)
    assert f"81.1 TFLOP/s {shown} matmul" in words(printed([product], details=True))


PEAKS = {"peak_gb_per_s": 3352, "peak_gflop_per_s": 66_900}
VECTOR = {"op": "matmul", "shape": "8192x1x8192", "time_s": 94.2e-6}


def test_a_share_is_of_the_peak_that_binds_the_case():
    alone = words(printed([row(**VECTOR, **PEAKS)], details=True))
    assert "1.42 TFLOP/s 85% of memory peak" in alone
    square = row("matmul", shape="4096x4096x4096", time_s=2.68e-3, **PEAKS)
    text = words(printed([row(**VECTOR, **PEAKS), square]))
    assert "1.42 memory 85%" in text and "51.3 77%" in text
    slow_units = row("add", shape=2**26, time_s=1e-3, peak_gb_per_s=3352, peak_gflop_per_s=100)
    assert "805 FLOP/s 67%" in words(printed([slow_units]))


def test_a_best_rate_names_the_settings_that_limit_it():
    download = row("download", shape=2**28, time_s=0.02, params="host_memory=pageable")
    text = words(printed([download], details=True))
    assert "link 13.4 GB/s download 256 MiB host_memory=pageable, cuda" in text


@pytest.mark.parametrize("width", [40, 80])
def test_no_number_is_cut_however_crowded_the_table(width):
    rows, times = [], range(101, 113)
    for index, time in enumerate(times):
        rows.append(
            row(
                "a_rather_long_name_for_an_op",
                BACKENDS[index % 4],
                "10000x12001x77",
                time * 1e-6,
                impl=f"impl_{index // 4}",
                params="cache=warm/data=integers/seed=123456789",
                flags="noisy throttled cache-resident",
            )
        )
    text = printed(rows, width)
    assert all(f"{time} µs" in text for time in times)
    assert "10000x12001x77" in text
    assert "…" not in text


def test_cubes_read_alike_and_transfers_name_no_impl():
    text = printed([row("matmul", shape=f"{n}x{n}x{n}") for n in (256, 1024)])
    assert "256^3" in text and "1024^3" in text
    assert "kernel" not in printed([row("upload"), row("alloc")])


@pytest.mark.parametrize(
    ("nbytes", "shown"), [(1536 << 10, "1.50 MiB"), (769 << 9, "393,728 B"), (1537, "1,537 B")]
)
def test_a_size_has_a_unit_only_where_that_is_exact(nbytes, shown):
    assert shown in printed([row(dtype="uint8", shape=str(nbytes), size_bytes=nbytes)])


def test_a_case_wrong_in_one_round_shows_its_reason_and_no_speed():
    wrong = row(status="wrong", reason="out[7] is 0, not 1.5", gb_per_s=777.0)
    text = printed([row(time_s=123e-6), wrong, row(time_s=123e-6)])
    assert "WRONG" in text
    assert "out[7] is 0, not 1.5" in text
    assert not re.search(r"123|777|GB/s|Best rates|are correct", text)


def test_a_compile_error_and_a_skip_are_said_once_for_all_their_cases():
    message = "k.cu(3): error: bad\n  y[i] = x;\n         ^"
    rows = [row(shape=n, status="error", reason=message) for n in range(1, 6)]
    rows += [row("dot", shape=n, status="skipped", reason="No float64.") for n in range(1, 4)]
    text = printed([*rows, row("sum", note="3 singular matrices")])
    assert text.count("error: bad\n    y[i] = x;\n           ^\n") == 1
    assert text.count("No float64.") == text.count("3 singular matrices") == 1
    assert "9 cases: 5 with an error, 1 correct, 3 skipped." in text


def test_the_best_correct_setting_is_marked():
    rows = [
        row("mine", params=f"tile={tile}", time_s=time, status=status)
        for tile, time, status in [(32, 2e-5, "ok"), (8, 1e-9, "wrong"), (16, 1e-5, "ok")]
    ]
    text = printed(rows)
    assert re.findall(r"tile=(\d+) .* (\S+)\n", text)[:3] == [
        ("16", "1.00×"),
        ("32", "2.00×"),
        ("8", "WRONG"),
    ]
    assert text.endswith("tile=16 is the fastest: 2.00× as fast as tile=32.\n")


@pytest.mark.parametrize(
    ("first", "third", "ending"),
    [
        ({}, {"impl": "a", "shape": 9, "status": "wrong"}, "b. But a had a wrong or failed case."),
        ({}, {"impl": "a", "shape": 9, "status": "timeout"}, "as fast as b."),
        ({}, {"impl": "b", "shape": 9, "status": "wrong"}, "as fast as b."),
        ({"flags": "weak-check"}, {"impl": "c", "time_s": 1}, "b. The check of a was weak."),
        ({}, {"impl": "c", "time_s": 1e-6, "flags": "unchecked"}, "above-peak do not count."),
        ({"time_s": 1.9e-5, "noise": None}, {"impl": "c", "time_s": 1}, "over b may be noise."),
    ],
)
def test_the_last_line_says_what_speaks_against_the_winner(first, third, ending):
    rows = [row(impl="a", **first), row(impl="b", time_s=2e-5), row(**third)]
    assert words(printed(rows)).endswith(ending)


def test_a_module_has_no_speed_up_from_a_time_above_the_peak():
    rows = [row("p", impl="eager", family=MODULES)]
    rows.append(row("p", impl="new", family=MODULES, time_s=1e-9, flags="above-peak"))
    assert "new correct 1.00 ns ±0.4% above-peak" in words(printed(rows))


def test_only_a_checked_case_is_called_correct():
    rows = [row(), row("copy", flags="unchecked"), row("scale", flags="weak-check")]
    assert "3 cases: 1 correct, 1 passed only a weak check, 1 not checked." in printed(rows)


CAPPED = {"flags": "throttled", "throttle_reasons": "power-cap", "peak_source": "cores at 1980 MHz"}


def test_a_flag_is_shown_and_explained_only_where_it_changes_what_to_believe():
    expected = [
        ({"flags": "noisy sampled-check launch-bound"}, ""),
        ({"noise": 0.2}, "noisy"),
        ({"flags": "launch-bound", "source": "mine.py:dot"}, "launch-bound"),
        (CAPPED | {"sm_clock_mhz": 1800}, ""),
        (CAPPED | {"sm_clock_mhz": 900}, "throttled"),
        (CAPPED | {"sm_clock_mhz": 1800, "throttle_reasons": "thermal"}, "throttled"),
        ({"flags": "cache-resident"}, ""),
        ({"flags": "cache-resident", "time_s": 1e-6}, "cache-resident"),
        ({"flags": "above-peak contended new"}, "above-peak contended new"),
    ]
    rows = [
        row("dot", shape=2**20 + n, resource="memory", **each)
        for n, (each, _) in enumerate(expected, 1)
    ]
    text = printed([row(shape=2**26, time_s=3e-4), *rows], width=120)
    assert re.findall(r"(?m)^1,048,5.*\d *(.*)$", text) == [shown for _, shown in expected]
    assert "\nthrottled: the device ran" in text and "sampled-check" not in text


def test_a_power_cap_in_a_later_round_is_as_harmless_as_in_the_first():
    assert "throttled" not in printed([row(), row(round=2, sm_clock_mhz=1800, **CAPPED)])


def test_every_flag_has_its_own_meaning():
    assert len({flag_meaning(flag) for flag in [*Flag, "new"]}) == len(Flag) + 1


def test_two_gpus_stand_side_by_side_under_their_names_with_a_ratio():
    rows = [row(op, time_s=time, **A100) for op, time in [("add", 2e-5), ("dot", 3e-5)]]
    rows += [row("sum", status="wrong", **A100), row("add"), row("dot"), row("sum"), row("copy")]
    rows.append(row(backend="opencl", device="pthread", device_type="cpu", device_id=""))
    text = words(printed(rows))
    assert "B: NVIDIA H100 case A: NVIDIA A100 80GB HBM3 A / B" in text
    assert "add float32 4 MiB 20.0 µs 10.0 µs 2.00×" in text
    assert "sum float32 4 MiB WRONG 10.0 µs copy float32 4 MiB - 10.0 µs" in text
    assert "opencl (CPU)" in text
    assert "B (NVIDIA H100 80GB HBM3) is 2.45× as fast as A (NVIDIA A100): the median of 2" in text
    assert not re.search("regress|slower", text, re.I)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"time_s": 1.01e-5}, "On cuda, A is about as fast as B."),
        ({"time_s": 2e-5}, "On cuda, A is 2.00× as fast as B."),
        (
            {"time_s": 1.05e-5, "noise": None},
            "On cuda, A is 1.05× as fast as B. That gap may be noise.",
        ),
        ({"load_s": 5}, "Only B ran under a soak's load, which can slow a GPU."),
        ({"time_s": 2e-5, "noise": 0.5}, "On cuda, A and B are too noisy to compare."),
    ],
)
def test_gpus_of_one_model_differ_only_beyond_their_noise(columns, expected):
    assert printed([row(), row(device_id="GPU-other", **columns)]).splitlines()[-1] == expected


def test_opposite_leads_of_two_gpus_cancel():
    rows = [row(), row("copy"), row(time_s=1e-4, **A100), row("copy", time_s=1e-6, **A100)]
    assert re.search("is about as fast as .* 2 cases, 0.100× to 10.0×", words(printed(rows)))


def test_a_hierarchy_shows_its_levels_and_only_with_details_its_cases():
    assert "memory_latency" not in (text := printed(probe_rows())) and "\nL2 " in text
    assert "memory_latency" in printed(probe_rows(), details=True)
    assert "memory_latency" in printed(probe_rows()[:3])


def test_a_fleet_gets_a_line_a_device_with_the_weakest_first():
    rows = [row(host=f"node{n}", time_s=2e-5 if n == 77 else 1e-5) for n in range(100)]
    text = printed([*rows, row("dot", host="node50", status="wrong")])
    assert re.findall(r"^node\d+", text, re.M)[:2] == ["node50", "node77"]
    assert "and 84 more" in text
    assert len(text.splitlines()) < 40
    assert printed(rows[:5], details=True).count("10.0 µs") == 5


def test_a_minimal_profile_shows_times_and_claims_no_check():
    text = printed([{"case": "resnet 50", "device": "RTX 4090", "status": "ok", "time_s": 0.0123}])
    assert "resnet 50 12.3 ms" in words(text)
    assert "1 not checked" in text and not re.search("correct|nan", text)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [([], "no rows"), ([row(status="skipped", device="", reason="No driver.")], "No driver.")],
)
def test_a_profile_with_nothing_timed_says_why(rows, expected):
    assert expected in printed(rows)


def test_names_stay_text():
    name = "[red]x\x1b[2J"
    text = printed([row(name, device=name, impl=name, note=name, host=name, flags=name)])
    assert "\x1b" not in text
    assert text.count("[red]x\\x1b[2J") >= 6


def test_a_programs_rows_get_the_profilers_table():
    text = printed([row("my_kernel", family="profile", sampling_s=1e-3), row()])
    assert re.search(r"calls.*my_kernel.*elementwise", text, re.S)


def test_the_time_shown_leaves_out_contended_rounds():
    rows = [row(time_s=3e-3, flags="contended", round=number) for number in (1, 2, 3, 4)]
    rows += [row(time_s=1e-3, round=number) for number in (5, 6, 7)]
    text = printed(rows)
    assert "medians of 3 rounds" in text
    assert "1.00 ms" in text
    assert "3.00 ms" not in text and "contended" not in text


def test_a_users_op_named_profile_gets_a_table_like_any_other():
    rows = [row(name) for name in ("profile", "project")]
    assert printed(rows[:1]) == printed(rows[1:]).replace("project", "profile")


def test_labels_show_only_the_params_that_are_away_from_their_default():
    description = {"workload": "mode=read/write steps=1 seed=42", "tuning": "tile=8"}
    text = printed([row("mine", params="mode=read/write/tile=8", resource="memory", **description)])
    assert "mine · float32 · mode=read/write" in text
    assert "4 MiB tile=8" in words(text)
    assert "steps" not in text


def test_another_tools_name_is_shown_whole():
    text = printed([{"case": "BM_x/float/1024/4/8", "device": "T4", "status": "ok", "time_s": 1}])
    assert "BM_x/float/1024/4/8" in text
