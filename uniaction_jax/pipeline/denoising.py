"""From checked shots to their latents, and from latents to frames."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float

from uniaction_jax.actions import Condition
from uniaction_jax.media.images import Picture
from uniaction_jax.model.dit import Program
from uniaction_jax.parallel import put, to_host
from uniaction_jax.pipeline.request import Shot
from uniaction_jax.pipeline.weights import Weights
from uniaction_jax.progress import track
from uniaction_jax.sampling import Job, Pass, Sampler, official_noise

type Latents = Float[np.ndarray, "f h w c"]


@dataclasses.dataclass(frozen=True)
class Denoiser:
    weights: Weights
    backend: str

    def denoise(self, shots: Sequence[Shot]) -> list[Latents]:
        """Clips of one size and schedule, side by side."""
        weights, clip, schedule = self.weights, shots[0].clip, shots[0].schedule
        jobs, solver = self._jobs(shots), schedule.start()
        channels = weights.backbone.codec_config.channels
        noise = [official_noise(shot.seed, clip.latent_shape, channels) for shot in shots]
        latents = put(np.stack(noise), weights.mesh)
        program = Program(clip, self.backend)
        backbone = weights.backbone
        experts = [backbone.experts[-1 if t < backbone.boundary else 0] for t in solver.timesteps]
        for expert, run in itertools.groupby(range(schedule.steps), experts.__getitem__):
            sampler = Sampler(weights.dit(expert), weights.adapter, jobs, program, weights.mesh)
            latents = sampler.run(latents, solver, track(list(run), "Denoising"), schedule.reuse)
            del sampler  # so that its expert can be freed before the next one loads
        return list(to_host(latents))

    def decode(self, latents: Latents) -> Iterator[Picture]:
        if not np.isfinite(latents).all():
            raise ValueError(
                "The sampled latents are not finite, so there is no video. Check the weights, "
                "lower the guidance, or try dtype float32 or the xla attention back end."
            )
        chunks = self.weights.codec.decode(latents[None])
        while True:
            # The mesh is set around each chunk, not across a yield into the caller's code.
            with jax.set_mesh(self.weights.mesh):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield from chunk[0]

    def _jobs(self, shots: Sequence[Shot]) -> list[Job]:
        text = self.weights.prompts(term.prompt for shot in shots for term in shot.terms)

        def one_pass(shot: Shot, prompt: str, action: Condition | None, weight: float) -> Pass:
            if action:
                return Pass(text[prompt], action.elements(shot.families), weight)
            first = self.weights.first_velocity(shot.image.tobytes(), shot.clip, prompt, shot.seed)
            return Pass(text[prompt], None, weight, first)

        def job(shot: Shot) -> Job:
            passes = [one_pass(shot, *term) for term in shot.terms]
            return Job(self.weights.first_frame(shot.image, shot.clip), passes)

        return [job(shot) for shot in shots]
