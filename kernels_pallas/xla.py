"""Attention in plain XLA, a block of queries at a time. It runs on every device."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kernels_pallas.keys import LOWEST_LOGIT, Keys, PerQuery, Queries, pad_to_multiple

BLOCK = 256


def _dot(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(
        spec, a.astype(b.dtype), b, precision="highest", preferred_element_type=jnp.float32
    )


def _joined(keys: Keys) -> tuple[Array, Array, Array]:
    k = jnp.concatenate([keys.k, keys.extra_k], 1).swapaxes(1, 2)
    v = jnp.concatenate([keys.v, keys.extra_v], 1).swapaxes(1, 2)
    return k, v, jnp.pad(keys.bias, ((0, 0), (keys.k.shape[1], 0)))[:, None, None]


def _split(x: Array) -> Array:
    block = -(-x.shape[2] // -(-x.shape[2] // BLOCK))
    x = pad_to_multiple(x, 2, block)
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, block, *x.shape[3:]), 2, 0)


def _merge(x: Array, n: int) -> Array:
    x = jnp.moveaxis(x, 0, 2)
    return x.reshape(*x.shape[:2], -1, *x.shape[4:])[:, :, :n]


def forward(q: Queries, keys: Keys, scale: float) -> tuple[Queries, PerQuery]:
    k, v, bias = _joined(keys)

    def block(q: Array) -> tuple[Array, Array]:
        logits = _dot("bhnd,bhmd->bhnm", q, k) * scale + bias
        peak = logits.max(-1, initial=LOWEST_LOGIT)
        weights = jnp.exp(logits - peak[..., None])
        total = jnp.maximum(weights.sum(-1), 1e-30)
        out = _dot("bhnm,bhmd->bhnd", weights, v) / total[..., None]
        return out.astype(q.dtype), peak + jnp.log(total)

    out, lse = lax.map(block, _split(q.swapaxes(1, 2)))
    return _merge(out, q.shape[1]).swapaxes(1, 2), _merge(lse, q.shape[1])


def backward(
    q: Queries, keys: Keys, scale: float, out: Queries, lse: PerQuery, d_out: Queries
) -> tuple[Queries, Keys]:
    k, v, bias = _joined(keys)
    delta = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)

    def block(sums: tuple[Array, ...], rows: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        q, d_out, lse, delta = rows
        logits = _dot("bhnd,bhmd->bhnm", q, k) * scale + bias
        weights = jnp.exp(jnp.minimum(logits - lse[..., None], 0))
        d_logits = weights * (_dot("bhnd,bhmd->bhnm", d_out, v) - delta[..., None])
        return (
            sums[0] + _dot("bhnm,bhnd->bhmd", d_logits, q) * scale,
            sums[1] + _dot("bhnm,bhnd->bhmd", weights, d_out),
            sums[2] + d_logits.sum((1, 2)),
        ), (_dot("bhnm,bhmd->bhnd", d_logits, k) * scale).astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    rows = tuple(map(_split, (q.swapaxes(1, 2), d_out.swapaxes(1, 2), lse, delta)))
    (dk, dv, d_bias), dq = lax.scan(block, (zeros, zeros, jnp.zeros_like(bias[:, 0, 0])), rows)
    dk, dv, m = (
        dk.astype(k.dtype).swapaxes(1, 2),
        dv.astype(v.dtype).swapaxes(1, 2),
        keys.k.shape[1],
    )
    d_keys = Keys(dk[:, :m], dv[:, :m], dk[:, m:], dv[:, m:], d_bias[:, m:])
    return _merge(dq, q.shape[1]).swapaxes(1, 2), d_keys
