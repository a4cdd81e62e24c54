"""Built-in sentences, pictures and sounds. Their lengths differ, so that some are padded."""

import numpy as np
from PIL import Image


def sentences() -> list[str]:
    return [
        "On 14 March the harbour's old crane lifted 3,200 crates, and nobody thought that it would last the winter.",
        "Is the library open on Sundays?",
        "Stir the flour into the warm milk, then wait until it thickens.",
    ]


def pictures() -> list[Image.Image]:
    """Patches of colour at three scales, with grain."""
    random = np.random.default_rng(0)
    made = []
    for _ in range(2):
        coarse = (random.integers(0, 256, (cells, cells, 3), np.uint8) for cells in (3, 12, 60))
        layers = [np.asarray(Image.fromarray(one).resize((320, 240), Image.Resampling.BICUBIC)) for one in coarse]
        pixels = np.average(layers, axis=0, weights=(4, 3, 1)) + random.normal(0, 4, (240, 320, 3))
        made.append(Image.fromarray((1.5 * pixels - 64).clip(0, 255).astype(np.uint8)))
    return made


def sounds(rate: int) -> list[np.ndarray]:
    """A gliding voice-like tone in syllables, over faint noise."""
    random = np.random.default_rng(0)
    made = []
    for seconds, pitch in ((2.0, 120), (1.2, 210)):
        time = np.arange(int(seconds * rate)) / rate
        phase = 2 * np.pi * pitch * (time + 0.1 * time**2)
        voice = sum(np.sin(order * phase) / order for order in range(1, 16)) * np.sin(2 * np.pi * 2 * time) ** 2
        made.append((0.2 * voice + random.normal(0, 0.005, time.shape)).astype(np.float32))
    return made
