"""The tiny checkpoints, and what the official code computes from them."""

from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parent / "golden"
INPUTS = GOLDEN / "inputs"
I2V, I2V_RELEASE = GOLDEN / "Wan2.2-I2V-tiny", GOLDEN / "UniAction-tiny"
TI2V, TI2V_RELEASE = GOLDEN / "Wan2.2-TI2V-tiny", GOLDEN / "UniAction-TI2V-tiny"
PROMPT = (INPUTS / "prompt.txt").read_text().strip()


def expected(name):
    return np.load(GOLDEN / "expected" / f"{name}.npz")


def channels_last(array):
    """A golden (channel, frame, row, column) array as a batch of one in our axis order."""
    return np.moveaxis(array, 0, -1)[None]


def relative_error(actual, reference):
    actual, reference = np.asarray(actual, np.float64), np.asarray(reference, np.float64)
    assert actual.shape == reference.shape
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference)
