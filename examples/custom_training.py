"""Swap the action embedding and add a loss, without editing the package.

    python examples/custom_training.py

It renders a few toy clips and continues the toy model's stage 2 on them.
"""

import itertools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from uniaction_jax import checkpoints, data
from uniaction_jax.actions import Elements
from uniaction_jax.model.adapter import ActionTokens, Adapter
from uniaction_jax.model.config import Clip
from uniaction_jax.model.dit import DiT, Program
from uniaction_jax.model.first_frame import FirstFrame
from uniaction_jax.parallel import Layout, parameter
from uniaction_jax.sampling import SHIFT
from uniaction_jax.toy.dataset import TABLE, write_dataset
from uniaction_jax.training.loss import Draw, Examples, Networks, predict
from uniaction_jax.training.step import Batching, Stepper

UPDATES, BATCH_SIZE = 8, 4


class PlaceAwareAdapter(Adapter):
    """Tokens that also hold their element's time and place, which UniAction leaves to RoPE."""

    def __init__(self, trained: Adapter) -> None:
        for name in ("config", "table", "norms", "lora", "places"):
            setattr(self, name, getattr(trained, name))
        self.place_embedding = parameter(jnp.zeros((3, trained.table.shape[1])))

    def __call__(self, elements: Elements, clip: Clip) -> ActionTokens:
        action = super().__call__(elements, clip)
        places = action.positions / jnp.array(clip.grid)
        return action._replace(tokens=action.tokens + places @ self.place_embedding[...])


def main() -> None:
    backbone, release = checkpoints.open_models("toy", None)
    info, mesh = release.info, Layout().mesh()
    clip = Clip(info.num_frames, info.height, info.width, backbone.codec_config.stride)

    def loss(adapter: Adapter, dit: DiT, examples: Examples, drawn: Draw) -> jax.Array:
        """Flow matching, plus a penalty on errors that flicker from frame to frame."""
        velocity = predict(Networks(dit, adapter=adapter), examples, drawn, Program(clip))
        error = FirstFrame.generated(velocity - (drawn.noise - examples.latents), dit.config)
        flicker = error[:, 1:] - error[:, :-1]
        return drawn.weight * (jax.vmap(jnp.mean)(error**2) + 0.1 * jax.vmap(jnp.mean)(flicker**2))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_dataset(folder, clips=8)
        cache = data.build_cache(folder / TABLE, folder / "cache", backbone, clip, mesh, "float32")
        batches = data.batches(cache, info.adapter.families, batch_size=BATCH_SIZE, seed=0)
        dit, adapter = backbone.load_dit(mesh, "float32"), release.load_adapter(mesh, "float32")
        stepper = Stepper(loss, optax.adam(1e-4), BATCH_SIZE, seed=0, shift=SHIFT)
        batching = Batching(mesh, BATCH_SIZE)
        with jax.set_mesh(mesh):
            state = stepper.start(PlaceAwareAdapter(adapter))
            for update, batch in enumerate(itertools.islice(batches, UPDATES)):
                examples = Examples(batch.latents, batch.first_frame, batch.text, batch.elements)
                state, report = stepper.update(state, dit, batching.microbatches(examples), update)
                print(f"update {update + 1}: loss {report.losses.mean():.4f}")
    print(f"The new embedding grew to {jnp.abs(state.trained.place_embedding[...]).max():.1e}")


if __name__ == "__main__":
    main()
