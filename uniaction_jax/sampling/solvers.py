"""The noise schedule, and the solver that follows it from pure noise to none."""

from typing import Protocol

import numpy as np
from jaxtyping import Array, Float

SHIFT = 5.0
TIMESTEPS = 1000  # the DiT's timestep at pure noise


def shifted(sigmas: Float[np.ndarray, "n"], shift: float) -> Float[np.ndarray, "n"]:
    """A larger shift spends more steps near pure noise."""
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def shifted_sigmas(steps: int, shift: float) -> Float[np.ndarray, "steps+1"]:
    """Noise levels from 1 to 0."""
    return shifted(np.linspace(1, 0, steps + 1), shift).astype(np.float32)


class Solver(Protocol):
    """One run's way down the schedule. It is called once a step, in order, outside `jit`."""

    timesteps: Float[np.ndarray, "steps"]

    def step(
        self, index: int, x: Float[Array, "..."], velocity: Float[Array, "..."]
    ) -> Float[Array, "..."]: ...


class Euler:
    def __init__(self, steps: int, shift: float = SHIFT) -> None:
        self.sigmas = shifted_sigmas(steps, shift)
        self.timesteps = self.sigmas[:-1] * TIMESTEPS

    def step(
        self, index: int, x: Float[Array, "..."], velocity: Float[Array, "..."]
    ) -> Float[Array, "..."]:
        return x + (self.sigmas[index + 1] - self.sigmas[index]) * velocity
