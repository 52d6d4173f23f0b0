"""Timing several programs fairly: warmed up, in turn, and long enough to reach a steady clock."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_SAMPLE_SECONDS = 0.1


def seconds_each[K](programs: Mapping[K, Callable[[], Any]], rounds: int = 5) -> dict[K, float]:
    """The median time of one call of each program, over rounds in which they take turns."""
    calls = {}
    for name, program in programs.items():
        jax.block_until_ready(program())
        calls[name] = math.ceil(_SAMPLE_SECONDS / _seconds(program, 1))
    samples = [[_seconds(programs[name], calls[name]) for name in programs] for _ in range(rounds)]
    return dict(zip(programs, map(statistics.median, zip(*samples, strict=True)), strict=True))


def _seconds(program: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = program()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
