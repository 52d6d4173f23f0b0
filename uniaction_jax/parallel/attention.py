"""Attention over token streams that are split along the `sequence` axis.

Devices form groups of neighbours, as large as divides the heads. An all-to-all inside a group
trades a device's share of the tokens for a share of the heads. If there are several groups, the
devices that hold the same heads then gather each other's keys and values.

Axes: b batch, n video tokens, e action elements, t text tokens, h heads, d head width.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas import attention
from uniaction_jax.parallel.rules import RULES, on_shards, shard_count, spec

(AXIS,) = RULES["token"]
# A device's heads go in up to this many chunks, so that one travels while another computes.
MAX_CHUNKS = 5


class Heads(NamedTuple):
    """One stream's queries, keys and values."""

    q: Float[Array, "b n h d"]
    k: Float[Array, "b n h d"]
    v: Float[Array, "b n h d"]


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The collectives between `devices` that share a sequence, in groups of `group`."""

    devices: int
    group: int

    def to_heads(self, x: Float[Array, "b n h d"]) -> Float[Array, "b n*group h/group d"]:
        return self._all_to_all(x, split=2, join=1)

    def to_tokens(self, x: Float[Array, "b n h d"]) -> Float[Array, "b n/group h*group d"]:
        return self._all_to_all(x, split=1, join=2)

    def whole(self, x: Float[Array, "b n h d"]) -> Float[Array, "b n*devices h/group d"]:
        """This device's heads of every token, in order."""
        x = self.to_heads(x)
        if self.group == self.devices:
            return x
        peers = [list(range(first, self.devices, self.group)) for first in range(self.group)]
        return jax.lax.all_gather(x, AXIS, axis=1, tiled=True, axis_index_groups=peers)

    def _all_to_all(self, x: Array, split: int, join: int) -> Array:
        if self.group == 1:
            return x
        starts = range(0, self.devices, self.group)
        groups = [list(range(start, start + self.group)) for start in starts]
        return jax.lax.all_to_all(x, AXIS, split, join, tiled=True, axis_index_groups=groups)


def joint_attention(
    video: Heads,
    action: Heads | None,
    bias: Float[Array, "b e"] | None,
    *,
    length: int,
    backend: str,
) -> tuple[Float[Array, "b n h d"], Float[Array, "b e h d"] | None]:
    """Both streams attend to the first `length` video keys and to the action keys.

    Only video queries see the size of `bias`; action queries see just its padding (-inf).
    """
    heads = video.q.shape[2]
    devices = shard_count("token")
    exchange = Exchange(devices, math.gcd(heads, devices))
    local_heads = heads // exchange.group
    chunks = max(n for n in range(1, MAX_CHUNKS + 1) if local_heads % n == 0) if devices > 1 else 1

    def attend(video: Heads, action: Heads | None, bias: Array | None) -> tuple[Array, Any]:
        keys = [exchange.whole(x)[:, :length] for x in (video.k, video.v)]

        def read(queries: Array, *extra: Array) -> Array:
            values = attention(exchange.to_heads(queries), *keys, *extra, backend=backend)
            return exchange.to_tokens(values)

        if action is None or bias is None:
            return read(video.q), None
        extra = [exchange.whole(x) for x in (action.k, action.v)]
        padding = jnp.where(bias == -jnp.inf, bias, 0)
        return read(video.q, *extra, bias), read(action.q, *extra, padding)

    def in_chunks(video: Heads, action: Heads | None, bias: Array | None) -> tuple[Array, Any]:
        def chunk[T](stream: T, index: int) -> T:
            return jax.tree.map(lambda x: jnp.split(x, chunks, axis=2)[index], stream)

        parts = [attend(chunk(video, i), chunk(action, i), bias) for i in range(chunks)]
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces, axis=2), *parts)

    tokens = spec("batch", "token")
    return on_shards(in_chunks, (tokens, tokens, spec("batch")), tokens)(video, action, bias)


def text_attention(
    q: Float[Array, "b n h d"],
    k: Float[Array, "b t h d"],
    v: Float[Array, "b t h d"],
    bias: Float[Array, "b t"],
    *,
    backend: str,
) -> Float[Array, "b n h d"]:
    """Attention to a few keys that every device holds, which needs no communication."""

    def attend(q: Array, keys: tuple[Array, Array, Array]) -> Array:
        return attention(q, None, None, *keys, backend=backend)

    tokens = spec("batch", "token")
    return on_shards(attend, (tokens, spec("batch")), tokens)(q, (k, v, bias))
