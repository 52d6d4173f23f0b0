"""From noise to latents: the schedule, the solvers, guidance and the sampler."""

from uniaction_jax.sampling.guidance import NEGATIVE_PROMPT, Guidance, Term
from uniaction_jax.sampling.noise import official_noise
from uniaction_jax.sampling.sampler import Job, Pass, Sampler
from uniaction_jax.sampling.schedule import Schedule
from uniaction_jax.sampling.solvers import SHIFT, TIMESTEPS, Euler, Solver, shifted_sigmas

__all__ = [
    "NEGATIVE_PROMPT",
    "SHIFT",
    "TIMESTEPS",
    "Euler",
    "Guidance",
    "Job",
    "Pass",
    "Sampler",
    "Schedule",
    "Solver",
    "Term",
    "official_noise",
    "shifted_sigmas",
]
