"""The public function, and the one custom VJP behind which every back end sits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from kernels_pallas import xla
from kernels_pallas.keys import Keys, PerQuery, Queries

_MODULES = {"xla": xla}
BACKENDS = tuple(_MODULES)
RESIDUALS = ("attention_output", "attention_log_sum_exp")

type _Saved = tuple[Queries, Keys, Queries, PerQuery]


def attention(
    q: Float[Array, "b n h d"],
    k: Float[Array, "b m h d"] | None,
    v: Float[Array, "b m h d"] | None,
    extra_k: Float[Array, "b e h d"] | None = None,
    extra_v: Float[Array, "b e h d"] | None = None,
    extra_bias: Float[Array, "b e"] | None = None,
    *,
    backend: str = "xla",
) -> Float[Array, "b n h d"]:
    """softmax(q·[k, extra_k] / √d + [0, extra_bias]) · [v, extra_v]."""
    absent = q[:, :0]
    k, v, extra_k, extra_v = (absent if x is None else x for x in (k, v, extra_k, extra_v))
    bias = jnp.zeros(extra_k.shape[:2]) if extra_bias is None else extra_bias
    if q.size == 0:
        return q
    return _attend(backend, q, Keys(k, v, extra_k, extra_v, bias.astype(jnp.float32)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(backend: str, q: Queries, keys: Keys) -> Queries:
    return _forward(backend, q, keys)[0]


def _forward(backend: str, q: Queries, keys: Keys) -> tuple[Queries, _Saved]:
    results = _MODULES[backend].forward(q, keys, q.shape[-1] ** -0.5)
    out, lse = map(checkpoint_name, results, RESIDUALS)
    return out, (q, keys, out, lse)


def _backward(backend: str, saved: _Saved, d_out: Queries) -> tuple[Queries, Keys]:
    q, keys, out, lse = saved
    return _MODULES[backend].backward(q, keys, q.shape[-1] ** -0.5, out, lse, d_out)


_attend.defvjp(_forward, _backward)
