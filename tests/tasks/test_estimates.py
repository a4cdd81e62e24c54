"""The loss that is estimated without labels, against the true one, on models whose own error is known."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, special
from skimage.metrics import peak_signal_noise_ratio

from converter_tests.compare.boxes import Boxes
from converter_tests.compare.intervals import Interval
from converter_tests.core.task import Chosen, TaskKind, TaskResult
from converter_tests.model.evaluation import Labels, Task
from converter_tests.tasks import classes
from converter_tests.tasks.boxes import Detections
from converter_tests.tasks.choosing import Chooser
from converter_tests.tasks.metric import Answer, Measure
from converter_tests.tasks.restoration import Picture, Sound
from converter_tests.tasks.views import resized
from converter_tests.verdict.task_loss import finding_of

LABELS = Labels(lambda number: {0}, "")


def measured(kind, answers, labels=None):
    (task,) = Chooser(["output"], answers[:32], ()).choose((), ())
    metric = kind(replace(task, labels=labels), answers[:32])
    for answer in answers:
        metric.add(answer)
    return task.kind, metric.measures()[0]


def classified(rng, count, noise):
    """The model's probabilities are right: each label is drawn by them."""
    scores = 6 * rng.normal(size=(count, 1, 10))
    truths = [{rng.choice(10, p=special.softmax(row[0]))} for row in scores]
    found = scores + noise * rng.normal(size=scores.shape)
    return [Answer("", [], [own], [other], truth) for own, other, truth in zip(scores, found, truths, strict=True)]


def of_classes(answers, labels=None):
    metric = classes.metric_for(Task(TaskKind.CLASSES, (0,), "", Chosen.GIVEN, labels=labels), answers[:32], ())
    for answer in answers:
        metric.add(answer)
    return metric.measures()[0]


def test_the_estimate_makes_a_loss_on_labels_nearer_to_the_truth_and_its_interval_holds():
    rng = np.random.default_rng(0)
    true = of_classes(classified(rng, 3000, noise=1)).loss.value
    each = [of_classes(classified(rng, 100, noise=1), LABELS) for _ in range(25)]
    plain = np.mean([abs(1 - one.converted / one.pytorch - true) for one in each])
    assert np.mean([abs(one.loss.value - true) for one in each]) < 0.7 * plain
    assert np.mean([one.loss.low <= true <= one.loss.high for one in each]) >= 0.8


@pytest.mark.parametrize(("lead", "lost", "loss"), [(0.01, True, 0.2), (9, False, 0)])
def test_labels_overrule_an_estimate_that_they_contradict(lead, lost, loss):
    """A fifth of the answers change: narrow ones that were right, or sure ones that were wrong anyway."""
    changed = Answer("", [], [np.array([[lead, 0, -9.0]])], [np.array([[0, lead, -9.0]])], {0 if lost else 2})
    kept = Answer("", [], [np.array([[9.0, 0, 0]])], [np.array([[9.0, 0, 0]])], {0})
    answers = [changed if one else kept for one in np.random.default_rng(0).permutation(400) < 80]
    assert of_classes(answers, LABELS).loss.value == pytest.approx(loss, abs=0.01)


@pytest.mark.parametrize("noise", [0.1, 2])
def test_the_average_precision_of_several_classes_is_estimated(noise):
    rng = np.random.default_rng(0)
    scores = rng.normal(-2, 3, (400, 1, 6))
    present = rng.random(scores.shape) < special.expit(scores)
    sides = zip(special.expit(scores), special.expit(rng.normal(scores, noise)), present, strict=True)
    answers = [Answer("", [], [own], [found], truth[0]) for own, found, truth in sides]
    true = of_classes(answers, Labels(lambda number: present[number, 0], ""))
    assert of_classes(answers).loss.value == pytest.approx(1 - true.converted / true.pytorch, rel=0.5, abs=0.005)


def test_few_inputs_without_a_changed_answer_do_not_clear_a_noisy_file():
    def high(noise):
        answers = classified(np.random.default_rng(0), 30, noise)
        return of_classes([one for one in answers if one.actual[0].argmax() == one.expected[0].argmax()][:8]).loss.high

    assert high(0.01) < 0.01 < 0.05 < high(2)


@pytest.mark.parametrize(
    ("loss", "code", "needed", "needs_labels"),
    [
        (Interval(0.015, 100, 0.02, 0.04, 0.01, 0.01), "loss-unseen", None, None),
        (Interval(0.06, 100, 0.02, 0.04, 0.03, 0.03), "task-lost", None, None),
        (Interval(0.01, 20, 0.08, 0.16), "task-in-doubt", 80, False),
        (Interval(0.07, 100, 0.079, 0.16, 0.03, 0.03), "task-in-doubt", 400, False),
        (Interval(0.03, 100, 0.01, 0.029, 0.02, 0.02), "task-in-doubt", 900, True),
        (Interval(0.02001, 100, 0.01, 0.02), "task-in-doubt", None, True),
    ],
)
def test_a_loss_is_decided_or_says_what_would_decide_it(loss, code, needed, needs_labels):
    result = TaskResult("output", TaskKind.CLASSES, "relative top-1", 1, 1 - loss.value, loss.inputs, loss.value)
    found = finding_of(result, Measure("", 1, 1, loss), max_loss=0.02)
    assert (found.code, found.data.get("needed"), found.data.get("needs_labels")) == (code, needed, needs_labels)


def scene(rng, shape=(1, 1, 48, 48)):
    """It has detail at every scale, as photographs do."""
    layers = sum(
        width * ndimage.gaussian_filter(rng.normal(size=shape), (0, 0, width, width)) for width in (0.5, 1.5, 4)
    )
    return (0.5 + 0.25 * layers).astype(np.float32)


def smoothed(array, widths=(0, 0, 1, 1)):
    return ndimage.gaussian_filter(array, widths)


def restorations(model, degrade, clean, noise, has_views=True):
    rng = np.random.default_rng(0)
    answers = []
    for _ in range(24):
        truth = clean(rng)
        given = degrade(rng, truth).astype(np.float32)
        own = model(given)
        found = own + noise * rng.normal(size=own.shape)
        rerun = (lambda inputs: [model(inputs[0])]) if has_views else None
        answers.append(Answer("", [given], [own], [found], truth, rerun))
    return answers


def noisy(rng, clean):
    return clean + 0.1 * rng.normal(size=clean.shape)


def hum(rng):
    return smoothed(rng.normal(size=(1, 5000)), (0, 8))


RESTORERS = {
    "denoiser": (Picture, smoothed, noisy, scene),
    "denoiser to 255": (
        Picture,
        lambda x: 255 * smoothed(x),
        lambda rng, y: noisy(rng, y / 255),
        lambda rng: 255 * scene(rng),
    ),
    "enhancer": (Sound, lambda x: 7 * smoothed(x, (0, 3)), noisy, hum),
}


@pytest.mark.parametrize("name", RESTORERS)
def test_a_restorer_shows_its_own_error_on_a_view(name):
    kind, model, degrade, clean = RESTORERS[name]
    noise = 0.3 * model(degrade(*(rng := np.random.default_rng(0), clean(rng))).astype(np.float32)).std()
    answers = restorations(model, degrade, clean, noise)
    task, estimate = measured(kind, answers)
    true = measured(kind, answers, LABELS)[1]
    assert (task, true.loss.value > 0.02) == (kind.__name__.lower(), True)
    assert estimate.pytorch == pytest.approx(true.pytorch, abs=4)
    assert 0.5 < estimate.loss.value / true.loss.value < 2


def test_an_enlarger_misses_about_as_much_detail_as_it_adds():
    rng = np.random.default_rng(0)
    answers = []
    for _ in range(8):
        truth = scene(rng)
        small = resized(truth, 24, 24)
        own = (truth + resized(small, 48, 48, "bicubic")) / 2
        answers.append(Answer("", [small], [own], [own + 0.02 * rng.normal(size=own.shape)], truth))
    (task, estimate), (_, true) = (measured(Picture, answers, labels) for labels in (None, LABELS))
    assert (task, true.loss.value > 0.02) == ("picture", True)
    assert estimate.loss.low < true.loss.value < estimate.loss.high


def test_without_a_view_the_interval_is_wider():
    with_view, without = (
        measured(Picture, restorations(smoothed, noisy, scene, 0.02, one))[1] for one in (True, False)
    )
    assert without.loss.low < with_view.loss.low < with_view.loss.high < without.loss.high


def test_psnr_is_scikit_images_and_si_sdr_ignores_the_scale():
    answers = restorations(smoothed, noisy, lambda rng: scene(rng).clip(0, 1), 0.02)
    wanted = np.mean([peak_signal_noise_ratio(one.truth, one.actual[0].clip(0, 1), data_range=1) for one in answers])
    assert measured(Picture, answers, LABELS)[1].converted == pytest.approx(wanted, abs=1e-3)
    tone, other = (np.sin(np.arange(6000) * 2 * math.pi / period)[None] for period in (20, 30))
    answers = [Answer("", [tone + other], [tone + other / 10], [5 * (tone + other / 2)], tone)] * 2
    found = measured(Sound, answers, LABELS)[1]
    assert (found.pytorch, found.converted) == pytest.approx((20, 6.02), abs=0.01)


def detections(has_views):
    """A detector finds one bright square, and errs by about two pixels. The file adds a third of that."""
    rng = np.random.default_rng(0)

    def table(corners):
        return np.vstack([[*corners, 0.9], np.tile([1, 1, 2, 2, 0.001], (7, 1))])[None]

    def model(inputs):
        rows, columns = np.nonzero(inputs[0][0, 0] > 0.5)
        return [table(rng.normal([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], 2))]

    for left, top in rng.integers(2, 30, (200, 2)):
        image = np.zeros((1, 1, 64, 64), np.float32)
        image[..., top : top + 30, left : left + 30] = 1
        own = model([image])
        found = table(own[0][0, 0, :4] + rng.normal(0, 0.6, 4))
        yield Answer("", [image], own, [found], rerun=model if has_views else None)


def test_boxes_that_move_by_less_than_the_models_own_error_cost_little():
    viewed, plain = (measured(Detections, list(detections(one)))[1].loss for one in (True, False))
    assert viewed.value < 0.6 * plain.value
    assert plain.low < 0.02  # so it is no mismatch either


def test_with_labels_a_detector_loses_what_they_show_though_the_stand_in_sees_less():
    """Each label is PyTorch's own box, so the file's small moves cost much."""
    answers = [replace(one, truth=Boxes.of(one.expected[0][0, 0, :4], np.zeros(1))) for one in detections(True)][:40]
    found = measured(Detections, answers, LABELS)[1]
    assert found.loss.value == pytest.approx(1 - found.converted / found.pytorch)
    assert found.loss.value > measured(Detections, answers)[1].loss.value


def test_labels_that_happen_to_favour_a_detectors_file_do_not_hide_what_the_stand_in_sees():
    """Both sides lie equally far from every label, on opposite sides of it."""
    answers = list(detections(True))[:40]
    shifted = [replace(one, actual=[one.expected[0] + [2, 0, 2, 0, 0]]) for one in answers]
    labelled = [replace(one, truth=Boxes.of(one.expected[0][0, 0, :4] + [1, 0, 1, 0], np.zeros(1))) for one in shifted]
    found = measured(Detections, labelled, LABELS)[1]
    assert found.converted == pytest.approx(found.pytorch)
    assert found.loss.high > 0.01
