"""cuDNN's flash attention for the plain keys, merged with XLA's for the few that have a bias.

cuDNN takes a bias only as a whole queries-by-keys array, hence the two parts.
"""

from functools import partial

import jax
import jax.numpy as jnp

# `jax.nn.dot_product_attention` rounds the log-sum-exp to bfloat16, too coarse to merge by.
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention
from jaxtyping import Array

from kernels_pallas import xla
from kernels_pallas.keys import Keys, PerQuery, Queries, merge_parts, pad


def forward(q: Queries, keys: Keys) -> tuple[Queries, PerQuery]:
    d, parts = q.shape[-1], []
    if keys.k.size:
        out, lse = _library(d, *map(_operand, (q, keys.k, keys.v)))
        parts.append((out[..., :d].astype(q.dtype), lse))
    if keys.extra_k.size:
        parts.append(xla.forward(q, keys.extra_only()))
    return merge_parts(*map(jnp.stack, zip(*parts, strict=True)))


def backward(
    q: Queries, keys: Keys, out: Queries, lse: PerQuery, d_out: Queries
) -> tuple[Array, ...]:
    """Given the output and log-sum-exp over all keys, each part's gradients stand alone."""
    even = keys.k.shape[1] // 2 * 2  # JAX lets cuDNN differentiate only even lengths
    rest = keys.extra_only(even)
    parts = []
    if even:
        parts.append(_library_gradients(q, keys.k[:, :even], keys.v[:, :even], out, lse, d_out))
    if rest.extra_k.size:
        dq, _, _, dk, dv = xla.backward(q, rest, out, lse, d_out)
        parts.append([dq, dk, dv])
    dqs, dks, dvs = zip(*parts, strict=True)
    return sum(dqs[1:], dqs[0]), *keys.parted_like(jnp.hstack(dks), jnp.hstack(dvs))


def _library_gradients(
    q: Queries, k: Array, v: Array, out: Queries, lse: PerQuery, d_out: Queries
) -> list[Array]:
    (_, n, _, d), dtype = q.shape, q.dtype
    q, k, v, out, d_out = (pad(_operand(x), 1, 2) for x in (q, k, v, out, d_out))
    (own_out, own_lse), pullback = jax.vjp(partial(_library, d), q, k, v)
    # The library saved its own part's results. With the merged ones swapped in, its forward pass
    # is dead code.
    merged = {id(own_out): out, id(own_lse): pad(lse, 2, 2)}
    pullback = jax.tree.map(lambda saved: merged.pop(id(saved), saved), pullback)
    if merged:
        raise NotImplementedError("This JAX does not save cuDNN's results where expected.")
    dq, dk, dv = pullback((d_out, jnp.zeros_like(own_lse)))
    return [x[..., :d].astype(dtype) for x in (dq[:, :n], dk, dv)]


def _operand(x: Array) -> Array:
    return pad(x.astype(jnp.bfloat16), 3, 8)


def _library(d: int, q: Array, k: Array, v: Array) -> tuple[Queries, PerQuery]:
    return dot_product_attention(q, k, v, scale=d**-0.5, return_residual=True)
