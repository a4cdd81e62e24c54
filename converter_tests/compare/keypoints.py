"""Object keypoint similarity (OKS), as COCO defines it."""

import numpy as np

# COCO's: how far its annotators disagree on each of a person's 17 keypoints, in units of the person's size.
_HEAD = (0.026, 0.025, 0.025, 0.035, 0.035)
_PERSON = np.array([*_HEAD, *np.repeat([0.079, 0.072, 0.062, 0.107, 0.087, 0.089], 2)])
_FILLED = 0.53  # of its box, by an object whose own area is not known. It is Ultralytics' figure


def areas_in(corners: np.ndarray) -> np.ndarray:
    return np.asarray(_FILLED * np.abs(corners[..., 2:] - corners[..., :2]).prod(axis=-1))


def oks(found: np.ndarray, true: np.ndarray, area: np.ndarray | float) -> np.ndarray:
    """The last axes are the keypoints, and x and y. A true one that is NaN does not count."""
    count = found.shape[-2]
    # Other sets get Ultralytics' default, where that is no laxer than a person's.
    sigmas = _PERSON if count == len(_PERSON) else min(1 / count, _PERSON.mean())
    squares = np.square(found - true).sum(axis=-1)
    each = np.exp(-squares / (2 * (2 * sigmas) ** 2 * np.maximum(area, 1e-12)[..., None]))
    is_labelled = ~np.isnan(true).any(axis=-1)
    return np.asarray(np.nansum(each, axis=-1) / is_labelled.sum(axis=-1).clip(1))
