"""The paper's ablations: other ways for the same elements to reach the video.

Axes: b batch, n video tokens, e elements, w model width.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from uniaction_jax.model.block import ActionStream
from uniaction_jax.model.config import Clip
from uniaction_jax.model.layers import layer_norm, project
from uniaction_jax.parallel import parameter, shard, text_attention

NO_CALIBRATION, SINUSOIDAL, LEARNED, CROSS_ATTENTION = ABLATIONS = (
    "no_calibration",  # every element's bias is 0
    "sinusoidal",  # a position is added to the token, and RoPE does not turn it
    "learned",  # the same, from trained tables
    "cross_attention",  # sinusoidal tokens, read by a cross-attention in place of the joint one
)
KNOTS = 32  # rows of each axis's learned table


def check(ablation: str) -> None:
    if ablation and ablation not in ABLATIONS:
        raise ValueError(f"Unknown ablation {ablation!r}. Use one of {', '.join(ABLATIONS)}.")


def place_tables(ablation: str, width: int, rngs: nnx.Rngs) -> nnx.Param | None:
    """The only parameters that an ablation adds."""
    if ablation != LEARNED:
        return None
    return parameter(jax.random.normal(rngs.params(), (3 * KNOTS, width)) / 3**0.5)


def ablate(
    ablation: str,
    tokens: Float[Array, "b e w"],
    positions: Float[Array, "b e 3"],
    bias: Float[Array, "b e"],
    tables: nnx.Param | None,
    clip: Clip,
) -> tuple[Float[Array, "b e w"], Float[Array, "b e 3"], Float[Array, "b e"]]:
    """What takes the place of the adapter's tokens, positions and bias."""
    if ablation == NO_CALIBRATION:
        return tokens, positions, jnp.where(bias == -jnp.inf, bias, 0)
    fractions = (positions + 0.5) / np.float32(clip.grid)
    if tables is None:
        places = _sinusoids(fractions, tokens.shape[-1], max(clip.grid))
    else:
        nearness = 1 - jnp.abs(fractions[..., None] * (KNOTS - 1) - np.arange(KNOTS))
        places = project(nearness.clip(0).reshape(*bias.shape, -1), tables[...].T)
    return tokens + places, jnp.zeros_like(positions), bias


def _sinusoids(
    fractions: Float[Array, "b e 3"], width: int, longest_axis: int
) -> Float[Array, "b e w"]:
    """From a quarter of a turn across the clip to half a turn for each token."""
    rates = np.geomspace(np.pi / 2, np.pi * longest_axis, -(-width // 6), dtype=np.float32)
    angles = (fractions[..., None] * rates).reshape(*fractions.shape[:2], -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :width]


def cross_attend(
    x: Float[Array, "b n w"], action: ActionStream, backend: str
) -> tuple[Float[Array, "b n w"], Float[Array, "b e w"]]:
    """A residual branch after a block, with no more parameters than the method has.

    Its projections are the block's own with the action LoRA. Its output is the LoRA's alone, so
    it starts at zero and adds nothing without an action. Elements pass through the FFN only.
    """
    block, stream, bias = action
    attention, elements = block.self_attn, layer_norm(stream.x, block.eps)
    keys = shard((attention.keys(elements), attention.values(elements)), "batch")
    read = text_attention(attention.queries(layer_norm(x, block.eps)), *keys, bias, backend=backend)
    assert attention.o.lora is not None
    return x + attention.o.lora(read.reshape(x.shape)), block.add_ffn(stream, stream.x)
