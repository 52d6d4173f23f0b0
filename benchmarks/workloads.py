"""The DiT with random weights, which cost what real ones do. It needs only JAX and Flax."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from kernels_pallas import choose_backend
from uniaction_jax.actions import FAMILIES, Elements
from uniaction_jax.model.adapter import Adapter, AdapterConfig
from uniaction_jax.model.config import Clip, DiTConfig
from uniaction_jax.model.dit import DiT, Program
from uniaction_jax.model.lora import LoraConfig
from uniaction_jax.model.published import A14B, WAN21_VAE
from uniaction_jax.parallel import abstract, put
from uniaction_jax.sampling import Job, Pass, Sampler

PROMPT_TOKENS = 40
TIMESTEP = 637.0


@dataclasses.dataclass(frozen=True)
class Scale:
    """Full size on an accelerator. On a CPU, a model with the same proportions."""

    dit: DiTConfig
    rank: int
    dtype: str
    clips: tuple[tuple[int, int, int], ...]  # (frames, height, width), the usual one first

    @property
    def adapter(self) -> AdapterConfig:
        return AdapterConfig(FAMILIES, LoraConfig(self.rank, self.rank), math.log(784))

    @property
    def backend(self) -> str:
        return choose_backend("auto", self.dtype)

    def clip(self, index: int = 0) -> Clip:
        return Clip(*self.clips[index], WAN21_VAE.stride)

    def random_networks(self, mesh: Mesh) -> tuple[DiT, Adapter]:
        def build() -> tuple[DiT, Adapter]:
            rngs = nnx.Rngs(0)
            return DiT(self.dit, self.dtype, rngs), Adapter(
                self.adapter, self.dit, self.dtype, rngs
            )

        with jax.set_mesh(mesh):
            return jax.tree.map(
                lambda x: _random(x.shape, x.dtype, x.sharding), abstract(build, mesh)
            )


FULL = Scale(A14B, 128, "bfloat16", ((81, 480, 832), (81, 720, 1280)))
REDUCED = Scale(
    DiTConfig(256, 704, heads=2, layers=4, in_channels=36, out_channels=16, text_width=192),
    rank=8,
    dtype="float32",
    clips=((81, 112, 176), (17, 96, 160)),
)


def scale_here() -> Scale:
    return REDUCED if jax.default_backend() == "cpu" else FULL


@jax.jit(static_argnums=(0, 1, 2))
def _random(shape: tuple[int, ...], dtype: Any, sharding: Any) -> jax.Array:
    """One matrix serves every layer, which keeps this quick and small."""
    values = jax.random.normal(jax.random.key(0), shape[-2:], dtype) * shape[-1] ** -0.5
    return jax.reshard(jnp.broadcast_to(values, shape), sharding)


def random_elements(count: int, clip: Clip) -> Elements | None:
    if not count:
        return None
    position = np.random.default_rng(count).uniform(0, (clip.num_frames - 1, 1, 1), (count, 3))
    zeros = np.zeros(count, np.int32)
    return Elements(zeros, zeros, position.astype(np.float32), np.ones(count, bool))


def step(
    dit: DiT, adapter: Adapter, mesh: Mesh, program: Program, elements: Sequence[int]
) -> Callable[[], jax.Array]:
    """The sampler's velocity with one pass for each count of `elements`; 0 is no action."""
    rng, clip = np.random.default_rng(0), program.clip
    latents, first_frame = rng.standard_normal((2, *clip.latent_shape, 16), np.float32)
    text = rng.standard_normal((PROMPT_TOKENS, dit.config.text_width), np.float32)
    passes = [Pass(text, random_elements(count, clip), 1.0) for count in elements]
    sampler = Sampler(dit, adapter, [Job(first_frame, passes)], program, mesh)
    return functools.partial(sampler.velocity, put(latents[None], mesh), TIMESTEP)


def relative_error(actual: Any, reference: Any) -> float:
    actual, reference = (np.asarray(x).astype(np.float64) for x in (actual, reference))
    return float(np.linalg.norm(actual - reference) / np.linalg.norm(reference))
