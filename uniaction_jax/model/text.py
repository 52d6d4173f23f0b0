"""An encoded prompt, without the padding that Wan appends to it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

# Prompts shorter than this share one compiled program; longer ones share another.
SHORT_TEXT = 128


class Text(NamedTuple):
    states: Float[ArrayLike, "b t text_width"]  # zero past each prompt's length
    length: Int[ArrayLike, "b"]


def batch_text(prompts: Sequence[Float[np.ndarray, "_ text_width"]], text_length: int) -> Text:
    """Pad the text encoder's outputs to a bucket that leaves room for one row of zeros."""
    lengths = np.array([len(states) for states in prompts], np.int32)
    rows = min(SHORT_TEXT, text_length) if lengths.max() < SHORT_TEXT else text_length
    return Text(np.stack([np.pad(s, ((0, rows - len(s)), (0, 0))) for s in prompts]), lengths)


def padding_bias(text: Text, text_length: int) -> Float[Array, "b t"]:
    """Wan attends to all its identical rows of padding: one key with bias ln(count) is the same."""
    row, length = jnp.arange(np.shape(text.states)[1]), jnp.asarray(text.length)[:, None]
    copies = (row < length) + (row == length) * (text_length - length)
    return jnp.log(copies.astype(jnp.float32))
