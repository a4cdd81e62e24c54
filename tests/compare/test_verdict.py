import numpy as np
import pytest
from conftest import codes, finding, samples_of, status_of
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.compare.tolerance import Rerun, RerunKind, Rule
from converter_tests.verdict.strict import judge

seeds = st.integers(0, 10_000)
shapes = st.lists(st.integers(1, 6), min_size=0, max_size=4).map(tuple)
scales = st.integers(-20, 20).map(lambda power: 10.0**power)


def pair(shape=(4, 50), seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return [np.asarray(scale * rng.standard_normal(shape), np.float32) for _ in range(2)]


def verdict(expected, actual, rule=None, reruns=(), steps=False):
    """Each of `reruns` holds one array for each input."""

    def rerun(sample, _):
        return [Rerun([again[int(sample.id)]], RerunKind.STEPS if steps else RerunKind.ROUNDING) for again in reruns]

    return judge(["y"], samples_of([[e] for e in expected]), [[a] for a in actual], rule or Rule(), rerun)


@given(shapes, seeds, scales)
def test_rounding_passes_at_any_scale(shape, seed, scale):
    expected = pair(shape, seed, scale)
    assert status_of(verdict(expected, [np.asarray(e * np.float32(1 + 3e-6)) for e in expected])) == "pass"


@given(shapes, seeds, scales)
def test_zeros_and_a_constant_fail_at_any_scale(shape, seed, scale):
    expected = pair(shape, seed, scale)
    assert status_of(verdict(expected, [np.zeros_like(e) for e in expected])) == "mismatch"
    assert status_of(verdict(expected, [expected[0], expected[0]])) == "mismatch"


@given(seeds, scales, st.integers(0, 3), st.integers(0, 49))
def test_one_wrong_value_is_found_and_placed(seed, scale, row, column):
    expected = pair(seed=seed, scale=scale)
    actual = [e.copy() for e in expected]
    actual[1][row, column] += 1e-3 * scale
    (output,) = verdict(expected, actual).outputs
    assert (output.worst_index, output.sample, output.mismatched) == ((row, column), 1, 1)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, np.nan])
def test_a_mask_does_not_loosen_the_tolerance(mask):
    expected = pair()
    for array in expected:
        array[:, 5:] = mask
    assert status_of(verdict(expected, expected)) == "pass"
    actual = [e.copy() for e in expected]
    actual[0][2, 1] += 2e-3
    assert status_of(verdict(expected, actual)) == "mismatch"


@pytest.mark.parametrize("rows", [1, 100])
def test_pixel_boxes_do_not_loosen_the_scores_beside_them(rows):
    rng = np.random.default_rng(0)
    expected = [np.hstack([rng.uniform(100, 640, (rows, 4)), rng.uniform(0, 1, (rows, 1))]) for _ in range(2)]
    assert status_of(verdict(expected, [e + np.array([5e-3] * 4 + [0]) for e in expected])) == "pass"
    assert status_of(verdict(expected, [e + np.array([0] * 4 + [2e-3]) for e in expected])) == "mismatch"


@pytest.mark.parametrize(
    ("expected", "actual", "code"),
    [
        (np.ones((1, 3)), np.ones(3), "output-shape"),
        (np.ones(3), np.ones(3, int), "output-dtype"),
        (np.ones(3, bool), np.ones(3, np.uint8), "output-dtype"),
        (np.array([1.0, 2.0]), np.array([1.0, np.nan]), "output-values"),
        (np.array([1.0, np.nan]), np.array([1.0, 0.0]), "output-values"),
        (np.array([1.0, np.inf]), np.array([1.0, -np.inf]), "output-values"),
        (np.array([2**60 + 1]), np.array([2**60]), "output-values"),
        (np.zeros(3), np.full(3, 0.01), "output-values"),
        (np.array([1j, 1]), np.array([-1j, 1]), "output-values"),
    ],
)
def test_what_is_never_close_enough(expected, actual, code):
    result = verdict([expected], [actual])
    assert (status_of(result), codes(result)[0]) == ("mismatch", code)


def test_the_words_of_a_mismatch_say_what_is_wrong_where_and_on_which_input():
    (fault,) = verdict([np.array([1.0, 2.0])], [np.array([1.0, np.nan])]).findings
    assert fault.message == (
        "output 'y' differs in 1 of 2 values; worst at [1]: nan where 2.0 is expected (1 are NaN on one side only) "
        "[on input 1]"
    )


def test_narrowed_integers_pass_and_a_missing_output_does_not():
    assert status_of(verdict([np.arange(3)], [np.arange(3, dtype=np.int32)])) == "pass"
    assert codes(judge(["a", "b"], samples_of([pair()]), [pair()[:1]], Rule())) == ["output-count"]


@pytest.mark.parametrize(
    "expected",
    [[np.ones(3), np.ones(3) + 1e-6], [np.zeros((0, 4))] * 2, [np.full(2, np.nan)] * 2, [np.zeros(3)]],
    ids=["constant", "empty", "nan", "one input and zeros"],
)
def test_a_comparison_that_cannot_fail_is_blind(expected):
    assert status_of(verdict(expected, expected)) == "blind"
    assert status_of(verdict(expected, expected, Rule(needs_variation=False))) == "pass"


def test_blindness_is_judged_under_the_tolerance_in_force():
    assert status_of(verdict(pair(), pair(), Rule(atol=100))) == "blind"


def test_a_tolerance_under_which_zeros_would_pass_is_blind():
    expected = [np.array([4.0, -4.0]), np.array([-4.0, 4.0])]
    assert status_of(verdict(expected, [e * 0 for e in expected], Rule(atol=5))) == "blind"


def test_one_blind_output_among_others_is_flagged():
    expected = [[array, np.ones(2)] for array in pair()]
    result = judge(["live", "dead"], samples_of(expected), expected, Rule())
    assert (status_of(result), [output.blind for output in result.outputs]) == ("pass", [False, True])


@pytest.mark.parametrize(
    ("own", "error", "status"), [(1e-3, 2e-3, "pass"), (1e-3, 6e-3, "mismatch"), (0.05, 0.02, "blind")]
)
def test_the_tolerance_widens_to_four_times_pytorchs_own_error_while_that_leaves_anything(own, error, status):
    expected = pair()
    result = verdict(expected, [e + error for e in expected], reruns=[[e.astype(float) + own for e in expected]])
    assert status_of(result) == status
    assert ("excused" in codes(result)) == (status != "mismatch")
    assert ("near-miss" in codes(result)) == (status == "mismatch")


def test_no_widening_without_reruns_or_of_the_users_own_atol():
    expected = pair()
    actual = [e + 2e-3 for e in expected]
    assert status_of(verdict(expected, actual)) == "mismatch"
    assert status_of(verdict(expected, actual, Rule(atol=1e-4), reruns=[[e + 1e-3 for e in expected]])) == "mismatch"


@given(seeds, st.integers(0, 49), st.integers(1, 49), st.booleans())
def test_a_value_that_jumps_excuses_itself_and_no_other(seed, column, further, steps):
    expected = pair(seed=seed)

    def jumped(*columns):
        return [e + np.isin(np.arange(50), columns) * (np.arange(4) == 0)[:, None] for e in expected]

    assert status_of(verdict(expected, jumped(column), reruns=[jumped(column)], steps=steps)) == "pass"
    result = verdict(expected, jumped(column, other := (column + further) % 50), reruns=[jumped(column)], steps=steps)
    assert (result.outputs[0].mismatched, result.outputs[0].worst_index) == (1, (0, other))


def test_an_argmax_may_differ_only_where_pytorch_wavers():
    expected = [np.array([1, 2]), np.array([3, 4])]
    wavering, tied = ([np.array([1, other]), expected[1]] for other in (7, 5))
    assert status_of(verdict(expected, [np.array([1, 7]), expected[1]], reruns=[wavering])) == "pass"
    assert status_of(verdict(expected, [np.array([1, 8]), expected[1]], reruns=[wavering])) == "mismatch"
    assert status_of(verdict(expected, [np.array([1, 8]), expected[1]], reruns=[wavering, tied])) == "pass"
    assert status_of(verdict(expected, [np.array([0, 8]), expected[1]], reruns=[wavering, tied])) == "mismatch"


def test_reruns_are_asked_for_only_while_an_input_fails():
    expected, asked = pair(), []

    def rerun(sample, _):
        for _ in range(5):
            asked.append(int(sample.id))
            yield Rerun([sample.expected[0] + 1e-3])

    assert (
        status_of(
            judge(["y"], samples_of([[e] for e in expected]), [[expected[0]], [expected[1] + 2e-3]], Rule(), rerun)
        )
        == "pass"
    )
    assert asked == [1]


@given(seeds, st.sampled_from([300.0, -1e4, 101325.0]))
def test_an_offset_does_not_hide_the_part_that_varies(seed, offset):
    varying = pair(seed=seed, scale=abs(offset) / 500)
    expected = [np.float32(offset) + v for v in varying]
    assert status_of(verdict(expected, [np.nextafter(e, np.float32(0)) for e in expected])) == "pass"
    assert status_of(verdict(expected, [np.float32(offset) + np.float32(1.01) * v for v in varying])) == "mismatch"


def test_complex_values_may_come_as_pairs():
    expected = [a + 1j * b for a, b in (pair(), pair(seed=1))]
    assert status_of(verdict(expected, [np.stack([e.real, e.imag], -1) for e in expected])) == "pass"
    assert status_of(verdict(expected, [np.stack([e.imag, e.real], -1) for e in expected])) == "mismatch"


def probed(expected, actual, rule=None):
    return judge(["y"], samples_of([[e] for e in expected], probes=1), [[a] for a in actual], rule or Rule())


def test_a_quiet_probe_is_judged_at_the_ordinary_scale():
    quiet = pair(scale=1e-7)[0]
    assert status_of(probed([*pair(), quiet], [*pair(), 2 * quiet])) == "pass"
    result = probed([*pair(), quiet], [*pair(), quiet + 1e-3])
    assert (result.failing, codes(result)[0]) == (2, "on-a-probe")


@pytest.mark.parametrize("loud", [1e3, 1e5, 1e9])
def test_a_loud_input_does_not_lend_its_tolerance_to_a_probe_of_usual_size(loud):
    given, probe = pair(scale=loud), pair(seed=1)[0]
    assert status_of(probed([*given, probe], [*given, probe + 5e-4])) == "pass"
    assert status_of(probed([*given, probe], [*given, probe + 0.02])) == "mismatch"


def test_the_users_atol_grows_with_a_loud_probe():
    loud, rule = pair(scale=100)[0], Rule(rtol=0, atol=1e-3)
    assert status_of(probed([*pair(), loud], [*pair(), loud + 0.05], rule)) == "pass"
    assert status_of(probed([*pair(), loud], [*pair(), loud + 0.5], rule)) == "mismatch"


def test_a_probe_does_not_cure_blindness():
    expected = [np.array([3]), np.array([3]), np.array([0])]
    assert status_of(probed(expected, expected)) == "blind"


@pytest.mark.parametrize(("place", "code"), [(1, "unstable-inputs"), (2, "unstable-probes")])
def test_an_input_on_which_rounding_moves_most_values_far_is_named(place, code):
    expected = [[array] for array in (*pair(), pair(seed=1)[0])]
    actual = [[array + 0.1 * (number == place)] for number, (array,) in enumerate(expected)]
    result = judge(["y"], samples_of(expected, probes=1), actual, Rule(), lambda place, outputs: [Rerun(outputs)])
    assert (status_of(result), finding(result, code)["inputs"]) == ("pass", [f"on input {place + 1}"])


@pytest.mark.parametrize(
    ("lost_rows", "expected_codes"),
    [(1, ["undefined-rows"]), (2, ["undefined-rows", "nan-spreads"]), (3, ["on-a-probe", "output-values"])],
)
def test_a_file_may_lose_an_undefined_row_and_what_its_nan_reaches_and_no_more(lost_rows, expected_codes):
    probe = pair(seed=1)[0]

    def filled(rows, value):
        return [np.where(np.arange(4)[:, None] < rows, value, probe)]

    reruns = [Rerun(filled(1, 7.0), RerunKind.UNDEFINED), Rerun(filled(2, np.nan), RerunKind.UNDEFINED_AS_NAN)]
    ordinary = [[array] for array in pair()]
    samples = samples_of([*ordinary, [probe]], probes=1)
    assert (
        codes(judge(["y"], samples, [*ordinary, filled(lost_rows, np.nan)], Rule(), lambda *_: reruns))
        == expected_codes
    )


def test_the_quick_verdict_benchmark(capsys):
    import benchmark_verdict

    assert benchmark_verdict.main(["--quick"]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| all")]
    wrong, conventional_passes, our_passes, right, _, our_alarms = map(int, row.strip("| ").split(" | ")[1:])
    assert (our_passes, our_alarms) == (0, 0)
    assert min(wrong, right) >= 30
    assert conventional_passes > wrong / 2
