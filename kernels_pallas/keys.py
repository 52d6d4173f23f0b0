"""The two sets of keys that every back end takes.

Axes: b batch, n queries, m plain keys, e extra keys, h heads, d head width.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

type Queries = Float[Array, "b n h d"]
type PerQuery = Float[Array, "b h n"]

# The running maximum starts here, not at -inf, so that a row of padding never forms inf - inf.
LOWEST_LOGIT = -1e30


class Keys(NamedTuple):
    """Plain and biased keys with their values. A set that is absent has length zero."""

    k: Float[Array, "b m h d"]
    v: Float[Array, "b m h d"]
    extra_k: Float[Array, "b e h d"]
    extra_v: Float[Array, "b e h d"]
    bias: Float[Array, "b e"]


def pad_to_multiple(x: Array, axis: int, multiple: int, value: float = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=value)
