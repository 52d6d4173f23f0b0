"""Attention in plain XLA, which runs on every device, at any head width.

A step takes a group of heads and a block of their queries against all keys, so memory grows with
the number of keys alone. Axes: g heads in a group, i queries in a block, j keys.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas import device
from kernels_pallas.keys import (
    LOWEST_LOGIT,
    LOWEST_SUM,
    Keys,
    PerQuery,
    Queries,
    even_block,
    pad,
    softmax_offset,
)

# Scores in one step: a CPU wants them in its cache, and an accelerator wants few launches.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**20, 2**26
_FEWEST_QUERIES = 128  # in a block, to pay for reading the keys
_PRODUCT_ROWS = 16  # matrix products are a tenth slower on a block that is no multiple of this


class _KeySet(NamedTuple):
    k: Float[Array, "*steps g d j"]  # turned once, not in every product
    v: Float[Array, "*steps g j d"]
    bias: Float[Array, "*steps g 1 j"] | None  # in the units of an unscaled score

    def scores(self, q: Float[Array, "g i d"]) -> Float[Array, "g i j"]:
        scores = _dot("gid,gdj->gij", q, self.k)
        return scores if self.bias is None else scores + self.bias


class _Blocking:
    """Cuts arrays into the steps of the two loops, and puts results together again."""

    def __init__(self, q: Queries, keys: Keys) -> None:
        self.b, self.n, self.h, self.d = q.shape
        heads, length = self.b * self.h, keys.k.shape[1] + keys.extra_k.shape[1]
        rows = (_CPU_SCORES if device.is_cpu() else _ACCELERATOR_SCORES) // length
        self.block = min(even_block(self.n, max(rows, _FEWEST_QUERIES), _PRODUCT_ROWS), self.n)
        self.group = max(g for g in range(1, max(rows // self.block, 1) + 1) if heads % g == 0)
        self.dtype = jnp.float32 if device.is_cpu() else q.dtype  # a CPU's bfloat16 is slower

    def groups(self, x: Float[Array, "b h *rest"]) -> Float[Array, "steps g *rest"]:
        return x.reshape(-1, self.group, *x.shape[2:])

    def operand(self, x: Float[Array, "b n h d"]) -> Float[Array, "b h n d"]:
        return x.swapaxes(1, 2).astype(self.dtype)

    def blocks(self, x: Float[Array, "b h n w"], fill: float = 0) -> Float[Array, "steps _ g i w"]:
        x = self.groups(pad(x, 2, self.block, fill))
        return x.reshape(*x.shape[:2], -1, self.block, x.shape[-1]).swapaxes(1, 2)

    def whole(self, x: Float[Array, "steps _ g i w"]) -> Float[Array, "b h n w"]:
        return x.swapaxes(1, 2).reshape(self.b, self.h, -1, x.shape[-1])[:, :, : self.n]

    def key_sets(self, keys: Keys) -> dict[str, _KeySet]:
        bias = self.d**0.5 * jnp.repeat(keys.bias[:, None, None], self.h, axis=1)
        sets = {"plain": (keys.k, keys.v, None), "extra": (keys.extra_k, keys.extra_v, bias)}
        return {
            name: jax.tree.map(self.groups, _KeySet(self.operand(k).mT, self.operand(v), bias))
            for name, (k, v, bias) in sets.items()
            if k.size
        }


def forward(q: Queries, keys: Keys) -> tuple[Queries, PerQuery]:
    keys = _one_set_if_small(q, keys)
    blocking, scale, dtype = _Blocking(q, keys), q.shape[-1] ** -0.5, q.dtype

    def attend(q: Array, sets: list[_KeySet]) -> tuple[Array, Array]:
        scores = [key_set.scores(q) for key_set in sets]
        peak = reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores]).clip(LOWEST_LOGIT)
        weights = [jnp.exp((s - peak) * scale) for s in scores]
        total = jnp.maximum(sum(w.sum(axis=-1, keepdims=True) for w in weights), LOWEST_SUM)
        out = sum(_dot("gij,gjd->gid", w, s.v) for w, s in zip(weights, sets, strict=True))
        return (out / total).astype(dtype), peak * scale + jnp.log(total)

    out, lse = lax.map(
        lambda group: lax.map(lambda q: attend(q, group[1]), group[0]),
        (blocking.blocks(blocking.operand(q)), list(blocking.key_sets(keys).values())),
    )
    return blocking.whole(out).swapaxes(1, 2), blocking.whole(lse)[..., 0]


def backward(
    q: Queries, keys: Keys, out: Queries, lse: PerQuery, d_out: Queries
) -> tuple[Array, ...]:
    regrouped = _one_set_if_small(q, keys)
    dq, d_keys = _gradients(q, regrouped, out, lse, d_out)
    if regrouped is not keys:
        return dq, *keys.parted_like(d_keys.extra_k, d_keys.extra_v)
    return dq, d_keys.k, d_keys.v, d_keys.extra_k, d_keys.extra_v


def bias_gradient(
    q: Queries, keys: Keys, out: Queries, lse: PerQuery, d_out: Queries
) -> Float[Array, "b e"]:
    if keys.bias.size == 0:
        return keys.bias
    return _gradients(q, keys.extra_only(), out, lse, d_out)[1].bias


def _one_set_if_small(q: Queries, keys: Keys) -> Keys:
    """A small problem takes longer to compile than to run, and one set is half the program."""
    small = q.size // q.shape[-1] * keys.k.shape[1] <= _CPU_SCORES
    return keys.extra_only(0) if small and keys.extra_k.size else keys


def _gradients(
    q: Queries, keys: Keys, out: Queries, lse: PerQuery, d_out: Queries
) -> tuple[Queries, Keys]:
    blocking, scale, dtype = _Blocking(q, keys), q.shape[-1] ** -0.5, q.dtype
    b, _, h, d = q.shape

    def of_group(group: tuple[tuple[Array, ...], dict[str, _KeySet]]) -> tuple[dict, Array]:
        blocks, sets = group

        def of_block(sums: dict, block: tuple[Array, ...]) -> tuple[dict, Array]:
            q, d_out, lse, offset = block
            dq, terms = jnp.zeros(q.shape, jnp.float32), {}
            for name, key_set in sets.items():
                weights = jnp.exp(key_set.scores(q) * scale - lse)
                d_logits = weights * (_dot("gid,gjd->gij", d_out, key_set.v) - offset)
                dq += _dot("gij,gdj->gid", d_logits, key_set.k)
                # Summed transposed, so that only the small operand has to be turned.
                dk, dv = (
                    _dot("gdi,gij->gdj", q.mT, d_logits),
                    _dot("gdi,gij->gdj", d_out.mT, weights),
                )
                terms[name] = dk, dv, d_logits.sum(axis=1)
            return jax.tree.map(jnp.add, sums, terms), (dq * scale).astype(dtype)

        zeros = {
            name: (
                *[jnp.zeros(s.k.shape, jnp.float32)] * 2,
                jnp.zeros(s.v.shape[:2], jnp.float32),
            )
            for name, s in sets.items()
        }
        return lax.scan(of_block, zeros, blocks)

    blocks = (
        blocking.blocks(blocking.operand(q)),
        blocking.blocks(blocking.operand(d_out)),
        blocking.blocks(lse[..., None], jnp.inf),  # no weight for the queries past the end
        blocking.blocks(softmax_offset(out, d_out)[..., None]),
    )
    sums, dq = lax.map(of_group, (blocks, blocking.key_sets(keys)))

    def of_set(name: str) -> tuple[Array, Array, Array]:
        if name not in sums:
            return q[:, :0], q[:, :0], keys.bias[:, :0]
        dk, dv = (x.reshape(b, h, d, -1).transpose(0, 3, 1, 2) for x in sums[name][:2])
        return (dk * scale).astype(dtype), dv.astype(dtype), sums[name][2].reshape(b, h, -1).sum(1)

    return blocking.whole(dq).swapaxes(1, 2), Keys(*of_set("plain")[:2], *of_set("extra"))


def _dot(spec: str, a: Array, b: Array) -> Array:
    """A float32 product of operands in the narrower of their two types."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    precision = "highest" if dtype == jnp.float32 else "default"
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)
