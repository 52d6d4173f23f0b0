"""What the TPU kernels share.

Scores are held keys by queries. With the queries in the lanes, a softmax reduces across vector
registers, not within them, and its running statistics are dense rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from kernels_pallas import device
from kernels_pallas.keys import LOG2_E, Queries, pad
from kernels_pallas.tiles import vmem_limit

LANES = 128


def head_major(x: Float[Array, "b n h d"], block: int = 1) -> Float[Array, "b h blocks lanes"]:
    return pad(pad(x.swapaxes(1, 2), 2, block), 3, LANES)


def scaled_queries(q: Queries, block: int) -> Float[Array, "b h blocks lanes"]:
    """Queries whose products with keys are base-2 logits: the vector unit is the bottleneck."""
    scale = q.shape[-1] ** -0.5 * LOG2_E
    return head_major((q.astype(jnp.float32) * scale).astype(q.dtype), block)


def bias_column(bias: Float[Array, "b e"]) -> Float[Array, "b e 1"]:
    return bias[..., None] * LOG2_E


def dot(a: Array, b: Array, contract: tuple[int, int]) -> Array:
    """The float32 product over axis `contract[0]` of `a` and axis `contract[1]` of `b`."""
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (contract[:1], contract[1:]), ((), ())
    return lax.dot_general(a.astype(b.dtype), b, axes, precision, jnp.float32)


def spans(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def call(kernel: Callable[..., None], grid: tuple[int, ...], **options: Any) -> Callable[..., Any]:
    """A `pallas_call` whose first three grid axes are independent, and may go to either core."""
    semantics: Any = ("parallel",) * 3 + ("arbitrary",) * (len(grid) - 3)
    compiler_params = pltpu.CompilerParams(
        dimension_semantics=semantics, vmem_limit_bytes=vmem_limit()
    )
    # JAX 0.11 reuses a trace of one function for another grid, stale `num_programs` and all.
    kernel = partial(kernel)
    return pl.pallas_call(
        kernel, grid=grid, compiler_params=compiler_params, interpret=device.is_cpu(), **options
    )
