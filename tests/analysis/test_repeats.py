from dataclasses import replace

from benchmarks.gate_simulation import EVEN, draw, verdicts
from gpubench.analysis.compare import GateOptions, compare
from gpubench.analysis.repeats import cases_to_repeat
from tests.gate_profiles import ADD, COPY, STEADY, failure, frame, rounds


def repeated(before, after, **options):
    cases = cases_to_repeat(frame(before), frame(after), GateOptions(), rounds=5, **options)
    return cases["case"].tolist()


def test_a_suspect_is_measured_up_to_the_bound_and_the_rest_are_left():
    before = rounds() + rounds(COPY)
    assert repeated(before, rounds(factor=2) + rounds(COPY)) == [ADD]
    assert repeated(before, rounds(factor=2) * 2 + rounds(COPY)) == []


def test_a_missed_floor_is_measured_again_and_a_failure_is_not():
    after = rounds(max_time_s=1e-4) + rounds(COPY, factor=2) + failure(COPY)
    assert repeated(rounds() + rounds(COPY), after) == [ADD]


def test_contended_rounds_are_made_up_for_within_the_bound():
    busy = rounds(times=[3], flags="contended")
    assert repeated(rounds(), rounds(times=STEADY[:4]) + busy) == [ADD]
    assert repeated(rounds(), rounds() + busy) == []
    assert repeated(rounds(), busy * 10) == []


def test_only_a_live_baseline_can_make_up_for_its_contended_rounds():
    before = rounds(times=STEADY[:2]) + rounds(times=[3] * 3, flags="contended")
    assert repeated(before, rounds()) == []
    assert repeated(before, rounds(), live_baseline=True) == [ADD]


def test_compare_on_the_final_profile_gives_the_simulations_verdicts():
    situation = replace(EVEN, slowdown=0.25, threshold=0.02, cases=40)
    (before,), (after,) = draw(situation, gates=1, seed=3)
    options = GateOptions(threshold=0.02)
    baseline = frame([row for case in range(40) for row in rounds(f"{case:02}", before[case])])
    rows = [row for case in range(40) for row in rounds(f"{case:02}", after[case, :5])]
    for index in range(5, 10):
        for case in cases_to_repeat(baseline, frame(rows), options, rounds=5)["case"]:
            rows += rounds(case, [after[int(case), index]])

    plain, final = verdicts(situation, gates=1, seed=3)
    assert plain.tolist() != final.tolist()
    found = compare(baseline, frame(rows), options).cases.sort_values("case")
    assert found["verdict"].tolist() == final[0].tolist()
