"""Our side of each job, through the Python interface."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.speed.worker import FIRST_FRAME_CLIP, PROMPT, STEPS, Job, serve
from benchmarks.workloads import TIMESTEP, random_elements
from uniaction_jax import UniActionPipeline, conditions, media, runtime
from uniaction_jax.actions import batch_elements
from uniaction_jax.configs import PRESETS
from uniaction_jax.estimates.cost import cost_here
from uniaction_jax.model.dit import Program
from uniaction_jax.model.first_frame import FirstFrame
from uniaction_jax.model.text import batch_text
from uniaction_jax.model.text_encoder import encode_prompt
from uniaction_jax.parallel import put
from uniaction_jax.pipeline import Request
from uniaction_jax.pipeline.denoising import Denoiser
from uniaction_jax.sampling import Job as SamplerJob
from uniaction_jax.sampling import Pass, Sampler
from uniaction_jax.settings import Settings
from uniaction_jax.training.loss import Examples, Networks
from uniaction_jax.training.recipe import Recipe, apply_changes
from uniaction_jax.training.stages import StageLoss, workload
from uniaction_jax.training.step import Batching, Stepper

PUSH = conditions.force((0.4, 0.6), (0.55, 0.6))


class Ours:
    def __init__(self, folder: Path, given: dict[str, np.ndarray]) -> None:
        self.folder, self.given, self.image = folder, given, given["video"][0, 0]

    @functools.cache  # noqa: B019
    def pipe(self, quantize: str = "") -> UniActionPipeline:
        options = {
            "dtype": str(self.given["dtype"]),
            "mesh": "data=1",
            "quantize": quantize or None,
        }
        return UniActionPipeline.from_pretrained(
            self.folder / "wan", self.folder / "release", **options
        )

    def denoiser(self, quantize: str = "") -> Denoiser:
        pipe = self.pipe(quantize)
        denoiser = pipe.denoiser(pipe.check(Request(self.image, PROMPT)), passes=2)
        jax.set_mesh(denoiser.weights.mesh)
        return denoiser

    def text(self) -> Job:
        encoder = self.denoiser().weights.text_encoder
        return lambda: encode_prompt(encoder, self.given["ids"])

    def first_frame(self) -> Job:
        codec = self.denoiser().weights.codec
        return lambda: codec.encode_first_frame(self.image[None], FIRST_FRAME_CLIP)

    def encode(self) -> Job:
        codec = self.denoiser().weights.codec
        return lambda: codec.encode(self.given["video"])

    def decode(self) -> Job:
        codec = self.denoiser().weights.codec
        return lambda: np.concatenate(list(codec.decode(self.given["latents"])), axis=1)

    def write_mp4(self) -> Job:
        return lambda: media.write_video(self.folder / "ours.mp4", self.given["video"][0], 16)

    def dit_pass(self, elements: str = "0") -> Job:
        (weights, backend), clip = vars(self.denoiser()).values(), self.pipe().defaults.clip
        one = Pass(self.given["text"], random_elements(int(elements), clip), 1.0)
        jobs, program = [SamplerJob(self.given["latents"][0], [one])], Program(clip, backend)
        sampler = Sampler(weights.dit(), weights.adapter, jobs, program, weights.mesh)
        latents = put(self.given["latents"], weights.mesh)
        return lambda: np.asarray(sampler.velocity(latents, TIMESTEP))

    def video(self, steps: str = str(STEPS)) -> Job:
        """Each call has a new image and prompt, so that no encoding is remembered."""
        calls = itertools.count()

        def job() -> None:
            image, prompt = np.roll(self.image, call := next(calls), axis=0), f"{PROMPT} {call}"
            self.pipe().generate(image, prompt, PUSH, steps=int(steps))

        return job

    def denoise(self, guidance: str = "2", steps: str = str(STEPS), quantize: str = "") -> Job:
        """A distilled checkpoint runs the same program as guidance 1."""
        settings = Settings(steps=int(steps), action_guidance=float(guidance))
        shot = self.pipe(quantize).check(Request(self.image, PROMPT, PUSH, settings))
        shots = (dataclasses.replace(shot, seed=seed) for seed in itertools.count())
        return lambda: self.denoiser(quantize).denoise([next(shots)])[0]

    def train_step(self, quantize: str = "") -> Job:
        """Stage 2, on one clip with a camera action."""
        (weights, backend), clip = vars(self.denoiser(quantize)).values(), self.pipe().defaults.clip
        recipe = Recipe.of(apply_changes(PRESETS["a14b"](), {"stage2.batch_size": 1}))
        dit, adapter = weights.dit(), weights.release.load_adapter(weights.mesh, "float32")
        work = workload("stage2", recipe, dit.config, adapter.config, clip, weights.dtype, 80)
        remat = cost_here(work, "data=1").remat
        loss = StageLoss("adapter", Program(clip, backend, remat), weights.dtype)
        stepper = Stepper(loss, recipe.stages["stage2"].optimiser.build(1000), 1, 0, recipe.shift)
        latents, text = self.given["latents"], batch_text([self.given["text"]], 512)
        elements = batch_elements([random_elements(80, clip)])
        examples = Examples(latents, FirstFrame(latents), text, elements)
        batch, state = Batching(weights.mesh, 1).microbatches(examples), stepper.start(adapter)

        def job() -> None:
            nonlocal state
            state, report = stepper.update(state, Networks(dit), batch, 0)
            assert report.applied

        return job

    def device_bytes(self) -> Any:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


if __name__ == "__main__":
    runtime.claim_gpu_memory()
    serve(Ours)
