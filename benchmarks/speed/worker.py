"""What both sides' processes do: `python -m SIDE FOLDER ROUNDS JOB...`. It needs only NumPy."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

PROMPT = "A red ball rolls across a wooden table, in soft morning light."
STEPS = 20
FIRST_FRAME_CLIP = 81

type Job = Callable[[], Any]  # returns once its work is done, with what the sides compare


def serve(side: Any) -> None:
    """Time each job of `side(folder, given)`, after one call that warms it up and is compared."""
    folder, rounds, names = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    jobs = side(folder, dict(np.load(folder / "given.npz")))
    seconds = {}
    for name in names:
        method, *arguments = name.split(":")
        job = getattr(jobs, method)(*arguments)
        if (result := job()) is not None:
            np.save(folder / f"{side.__name__}-{name}.npy", result)
        if rounds:
            seconds[name] = statistics.median(_seconds(job) for _ in range(rounds))
    print(json.dumps({"seconds": seconds, "device_bytes": jobs.device_bytes()}))


def _seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start
