"""UniPC (Zhao et al., 2023) at order 2 with B(h) = e^h - 1, on the schedule of Wan's authors.

Each step estimates the clean video. With that estimate it first redoes the step before, at one
order higher and with no further pass, and then takes the next step.
"""

import math

import numpy as np
from jaxtyping import Array, Float

from uniaction_jax.sampling.solvers import SHIFT, TIMESTEPS, shifted

FIRST_SIGMA = 1 - 1 / TIMESTEPS  # before the shift; at 1 the log signal-to-noise ratio is infinite


class UniPC:
    def __init__(self, steps: int, shift: float = SHIFT) -> None:
        sigmas = shifted(np.linspace(FIRST_SIGMA, 0, steps + 1), shift)
        self.sigmas: list[float] = sigmas.astype(np.float32).tolist()
        self.timesteps = np.floor(sigmas[:-1] * TIMESTEPS).astype(np.float32)
        self._clean: list[Array] = []  # the last two estimates
        self._start: Array | None = None  # where the last step began

    def step(
        self, index: int, x: Float[Array, "..."], velocity: Float[Array, "..."]
    ) -> Float[Array, "..."]:
        clean = x - self.sigmas[index] * velocity
        if self.sigmas[index + 1] == 0:
            return clean
        if self._start is not None:
            x = self._advance(index - 1, self._start, ahead=clean)
        self._clean, self._start = [*self._clean[-1:], clean], x
        return self._advance(index, x)

    def _advance(self, index: int, x: Array, ahead: Array | None = None) -> Array:
        """Step `index`, as a predictor or, given the estimate at its end, as a corrector."""
        sigma, following = self.sigmas[index : index + 2]
        h = self._log_snr(index + 1) - self._log_snr(index)
        decay = math.expm1(-h)
        *earlier, clean = self._clean
        estimate, ahead_weight = clean, 0.5
        if earlier:
            ratio = (self._log_snr(index - 1) - self._log_snr(index)) / h
            earlier_weight = 0.5
            if ahead is not None:  # the weights that make the step exact for a quadratic
                first = -decay / h - 1
                moments = first / decay, (-2 * first / h - 1) / decay
                earlier_weight = (moments[0] - moments[1]) / (1 - ratio)
                ahead_weight = moments[0] - earlier_weight
            estimate = estimate + earlier_weight / ratio * (earlier[0] - clean)
        if ahead is not None:
            estimate = estimate + ahead_weight * (ahead - clean)
        return following / sigma * x - (1 - following) * decay * estimate

    def _log_snr(self, index: int) -> float:
        return math.log(1 / self.sigmas[index] - 1)
