import numpy as np
import pytest
from conftest import codes, finding, status_of
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.compare import metrics
from converter_tests.verdict.budget import Standard, judge_quantized

seeds = st.integers(0, 10_000)
INT8 = 4.0


def logits(seed=0):
    return list(np.random.default_rng(seed).standard_normal((8, 1, 200)) - 10.8)


def quantized(expected, actual, budget=10.0, name="y"):
    return judge_quantized({name: Standard(budget)}, [[e] for e in expected], [[a] for a in actual])


@given(seeds, st.floats(-100, 100))
def test_snr_ignores_what_does_not_depend_on_the_input(seed, offset):
    expected = [e + offset for e in logits(seed)]
    assert metrics.snr(expected, [np.mean(expected, axis=0)] * 8) == pytest.approx(0, abs=1e-6)
    assert metrics.snr(expected, [e + 0.1 for e in expected]) == pytest.approx(19.4, abs=0.7)


def test_a_budget_fails_the_wrong_input_and_is_blind_when_a_constant_would_meet_it():
    expected = logits()
    assert status_of(quantized(expected, expected[::-1])) == "mismatch"
    assert status_of(quantized(expected, expected, budget=0)) == "blind"


def test_an_output_that_ignores_its_input_is_named():
    expected = logits()
    assert "ignores-input" in codes(quantized(expected, [expected[0]] * 8))


@pytest.mark.parametrize(("margin", "status"), [(0.01, "pass"), (2.0, "mismatch")])
def test_a_top1_flip_counts_only_for_a_clear_winner(margin, status):
    expected = logits()
    expected[0][0, :2] = [0, -margin]
    actual = [e + 0.02 * (n + 10.8) for e, n in zip(expected, logits(1), strict=True)]
    actual[0][0, :2] = [-margin, 0]
    result = quantized(expected, actual)
    assert status_of(result) == status
    assert result.outputs[0].top1_agreement < 1


def draws(seed, shape, count=8):
    return list(np.random.default_rng(seed).standard_normal((count, *shape)))


def to_int8(arrays):
    """With one scale for all, as a quantized tensor has."""
    step = (np.max(arrays) - min(np.min(arrays), 0)) / 255
    return [np.round(array / step) * step for array in arrays]


@given(seeds, st.sampled_from([(1,), (1, 3), (1, 10), (2, 200), (1, 6, 5, 5), (1, 40, 3)]), st.integers(2, 30))
def test_plain_noise_well_within_the_budget_passes(seed, shape, count):
    expected = draws(seed, shape, count + 6)
    noise = 0.1 * np.std(expected, axis=0).mean()
    actual = [e + noise * n for e, n in zip(expected, draws(seed + 1, shape, count + 6), strict=True)]
    assert status_of(quantized(expected, actual, INT8)) == "pass"


@given(seeds, st.sampled_from([1, 2]), st.sampled_from([1, 20, 80]), st.sampled_from([1, 1e-3]))
def test_scores_packed_beside_boxes_are_judged_by_themselves(seed, axis, classes, confidence):
    rows = [1 / (1 + np.exp(-one)) for one in draws(seed, (1, 4 + classes, 50))]
    expected = [np.moveaxis(np.concatenate([640 * r[:, :4], confidence * r[:, 4:]], 1), 1, axis) for r in rows]
    assert status_of(quantized(expected, [e.astype(np.float16) for e in expected], INT8)) == "pass"
    result = quantized(expected, to_int8(expected), INT8)
    lost = finding(result, "part-lost")
    assert lost["part"] == (f"channels 4 to {3 + classes}" if classes > 1 else "channel 4") + " of axis 2" * (axis - 1)
    assert (lost["left"], bool(lost["sharing"])) == (1, True)
    assert result.outputs[0].snr_db < 1


@given(seeds)
def test_scores_with_a_few_values_left_fail_even_within_the_budget(seed):
    rows = [1 / (1 + np.exp(-3 * one)) for one in draws(seed, (1, 7, 50))]
    expected = [np.concatenate([96 * row[:, :4], row[:, 4:]], 1) for row in rows]
    result = quantized(expected, to_int8(expected), INT8)
    lost = finding(result, "part-lost")
    assert (lost["left"], lost["snr"] > INT8, status_of(result)) == (4, True, "mismatch")


@given(seeds)
def test_rare_classes_and_dead_channels_are_not_parts(seed):
    probabilities = [np.exp(4 * one) / np.exp(4 * one).sum() for one in draws(seed, (1, 20))]
    features = [np.maximum(one - np.array([0, 0, 0, 3.2])[:, None, None], 0) for one in draws(seed, (1, 4, 9, 9))]
    for expected in (probabilities, features):
        assert status_of(quantized(expected, to_int8(expected), INT8)) == "pass"


def with_columns(array, count, change):
    return np.concatenate([change(array[:, :count]), array[:, count:]], axis=1)


@pytest.mark.parametrize(
    ("spoil", "code", "data"),
    [
        (lambda i, e: e * 0.5, "wrong-gain", {"gain": pytest.approx(0.5, abs=0.01)}),
        (lambda i, e: e * 1.15, "wrong-gain", {"gain": pytest.approx(1.15, abs=0.01)}),
        (lambda i, e: e + 0.4, "wrong-offset", {"offset": pytest.approx(0.4, abs=0.01)}),
        (lambda i, e: e.clip(max=1.8), "top-class-clipped", {}),
        (lambda i, e: e * (i != 7), "inputs-flat", {"inputs": ["on input 8"]}),
        (lambda i, e: np.roll(e, i == 3), "inputs-noisy", {"inputs": ["on input 4"]}),
        (lambda i, e: with_columns(e, 30, np.zeros_like), "channels-stuck", {"channels": "channels 0 to 29"}),
        (lambda i, e: with_columns(e, 30, lambda part: -part), "channels-noisy", {"channels": "channels 0 to 29"}),
        (lambda i, e: np.where((i == 2) & (e > 3), np.nan, e), "not-finite", {"inputs": ["on input 3"]}),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_faults_that_an_overall_snr_passes(seed, spoil, code, data):
    expected = draws(seed, (1, 1000), 50)
    expected[2][0, 0] = 3.5
    found = finding(quantized(expected, [spoil(i, e) for i, e in enumerate(expected)], INT8), code)
    assert {key: found[key] for key in data} == data


@given(seeds, st.floats(0, 0.5))
def test_more_noise_never_excuses_a_flip(seed, noise):
    expected = draws(seed, (1, 200), 20)
    expected[5][0, :2] = [6, 3.5]
    actual = [e + noise * n for e, n in zip(expected, draws(seed + 1, (1, 200), 20), strict=True)]
    actual[5][0, :2] = [3.5, 9]
    assert "on input 6" in finding(quantized(expected, actual, INT8), "top-class-lost")["inputs"]


@pytest.mark.parametrize(
    ("name", "width", "change", "ranked"),
    [
        ("output", 10, lambda x: x, True),
        ("logits", 128, lambda x: x, True),
        ("output", 128, lambda x: np.exp(x) / np.exp(x).sum(), True),
        ("output", 384, lambda x: x, False),
        ("embedding", 10, lambda x: x, False),
        ("output", 10, lambda x: x / np.linalg.norm(x), False),
    ],
)
def test_top1_is_given_for_class_scores_alone_and_cosine_for_all(name, width, change, ranked):
    expected = list(map(change, draws(0, (1, width))))
    (output,) = quantized(expected, [*expected[:7], -expected[7]], name=name).outputs
    assert (output.top1_agreement, output.cosine) == (0.875 if ranked else None, -1)
    assert output.top1_changed == (("on input 8",) if ranked else ())


def masks(seed, shares):
    return list(np.random.default_rng(seed).choice(len(shares), (8, 1, 32, 32), p=shares))


@given(seeds, st.floats(0.05, 0.35))
def test_a_mask_must_beat_the_best_constant(seed, foreground):
    expected = masks(seed, [1 - foreground, foreground])
    assert codes(quantized(expected, [0 * e for e in expected], INT8)) == ["near-a-constant"]
    rough = [e ^ flips for e, flips in zip(expected, masks(seed + 1, [0.99, 0.01]), strict=True)]
    assert status_of(quantized(expected, rough, INT8)) == "pass"


def test_a_mask_may_lose_neither_a_class_nor_an_input():
    expected = masks(0, [0.5, 0.45, 0.05])
    assert finding(quantized(expected, [e * (e < 2) for e in expected], INT8), "value-lost")["values"] == [2]
    blank = quantized(expected, [0 * expected[0], *expected[1:]], INT8)
    assert finding(blank, "inputs-blank")["inputs"] == ["on input 1"]


def test_pixels_may_be_off_by_one():
    expected = list(np.random.default_rng(0).integers(0, 255, (8, 1, 3, 9, 9), np.uint8))
    assert status_of(quantized(expected, [e + 1 for e in expected], INT8)) == "pass"
    halved = quantized(expected, [e // 2 for e in expected], INT8)
    assert (status_of(halved), finding(halved, "integers-differ")["count"]) == ("mismatch", np.count_nonzero(expected))


@pytest.mark.parametrize(
    ("mask", "status"), [(-np.inf, "pass"), (-65504, "pass"), (0, "mismatch"), (np.nan, "mismatch")]
)
def test_a_mask_in_an_output_only_has_to_stay_one(mask, status):
    scores, masked = draws(0, (1, 6, 6)), np.triu(np.ones((6, 6), bool), 1)
    expected, actual = ([np.where(masked, value, one) for one in scores] for value in (-1e9, mask))
    assert status_of(quantized(expected, actual, 35)) == status


def test_a_pass_says_when_many_small_values_became_zero():
    depths = [np.where(one > 1, 0.7, 1000 + 100 * one) for one in draws(0, (1, 20, 20))]
    assert codes(quantized(depths, to_int8(depths), INT8)) == ["small-values"]
    smooth = draws(0, (1, 20, 20))
    assert codes(quantized(smooth, to_int8(smooth), INT8)) == []
