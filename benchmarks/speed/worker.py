"""What both sides' processes do: `python -m SIDE FOLDER ROUNDS JOB...`. It needs only NumPy."""

import json
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

PROMPT = "A red ball rolls across a wooden table, in soft morning light."
STEPS = 20
FIRST_FRAME_CLIP = 81

type Job = Callable[[], Any]  # returns once its work is done, with what the sides compare


def serve(side: Any) -> None:
    """Time the jobs of `side(folder, given)` in turn, after a call that warms each up."""
    folder, rounds, names = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    maker, jobs = side(folder, dict(np.load(folder / "given.npz"))), {}
    for name in names:
        method, *arguments = name.split(":")
        jobs[name] = getattr(maker, method)(*arguments)
        if (result := jobs[name]()) is not None:
            np.save(folder / f"{side.__name__}-{name}.npy", result)
    samples = [list(map(_seconds, jobs.values())) for _ in range(rounds)]
    seconds = dict(zip(jobs, map(statistics.median, zip(*samples, strict=True)), strict=False))
    print(json.dumps({"seconds": seconds, "device_bytes": maker.device_bytes()}))


def _seconds(job: Job) -> float:
    calls, seconds = timeit.Timer(job).autorange()
    return seconds / calls
