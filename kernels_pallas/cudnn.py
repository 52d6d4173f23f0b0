"""cuDNN's flash attention for the plain keys, merged with XLA's for the few that have a bias.

cuDNN takes a bias only as a whole queries-by-keys array, hence the two parts.
"""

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
    d = q.shape[-1]
    dq, dk, dv, *d_extra = jnp.zeros_like(q), keys.k, keys.v, keys.extra_k, keys.extra_v
    if keys.extra_k.size:
        dq, _, _, *d_extra = xla.backward(q, keys.extra_only(), out, lse, d_out)
    if keys.k.size:
        operands = map(_operand, (q, keys.k, keys.v))
        own, pullback = jax.vjp(lambda *qkv: _library(d, *qkv), *operands)
        # The library saved its own part's results. Swap in the merged ones, and its forward pass
        # becomes dead code.
        merged = {id(own[0]): _operand(out), id(own[1]): lse}
        pullback = jax.tree.map(lambda saved: merged.pop(id(saved), saved), pullback)
        if merged:
            raise NotImplementedError("This JAX does not save cuDNN's results where expected.")
        gradients = pullback((_operand(d_out), jnp.zeros_like(lse)))
        plain_dq, dk, dv = (x[..., :d].astype(q.dtype) for x in gradients)
        dq += plain_dq
    return dq, dk, dv, *d_extra


def _operand(x: Array) -> Array:
    return pad(x.astype(jnp.bfloat16), 3, 8)


def _library(d: int, q: Array, k: Array, v: Array) -> tuple[Queries, PerQuery]:
    return dot_product_attention(q, k, v, scale=d**-0.5, return_residual=True)
