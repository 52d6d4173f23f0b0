"""The forward kernel. It runs over the biased keys, then resumes over the plain ones.

Two launches give each a single code path. A second path in one kernel of this size is reported to
triple its time.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from kernels_pallas.keys import (
    LOG2_E,
    LOWEST_LOGIT,
    LOWEST_SUM,
    Keys,
    PerQuery,
    Queries,
    Ref,
    even_block,
)
from kernels_pallas.tiles import TPU_SCORE_KEYS, TpuTiles, tpu_tiles
from kernels_pallas.tpu import layout
from kernels_pallas.tpu.layout import LANES, dot, head_major, spans

_SOFTMAX_KEYS = 256  # few enough for the weights to stay in registers

# The output so far, transposed, and its base-2 log-sum-exp.
type _Result = tuple[Float[Array, "b h d n"], Float[Array, "b h 1 n"]]


def forward(q: Queries, keys: Keys, tiles: TpuTiles | None = None) -> tuple[Queries, PerQuery]:
    tile = (tiles or tpu_tiles()).forward
    (_, n, _, d), m = q.shape, keys.k.shape[1]
    block_q = even_block(n, tile.queries, LANES)
    queries = layout.scaled_queries(q, block_q)
    # Of the larger sizes, the one that leaves the fewest plain keys to the biased launch.
    plain_block = min(range(tile.keys, tile.keys // 2, -_SOFTMAX_KEYS), key=lambda size: m % size)
    plain = m - m % plain_block
    result: _Result | tuple[()] = ()
    if rest := m - plain + keys.extra_k.shape[1]:
        block = even_block(rest, tile.keys, LANES)
        k, v, bias = keys.biased_from(plain, block)
        result = _launch(queries, k, v, (layout.bias_column(bias),), (), block_q, block)
    if plain:
        result = _launch(queries, keys.k, keys.v, (), result, block_q, plain_block)
    out, lse = result  # type: ignore[misc]
    return out[:, :, :d, :n].transpose(0, 3, 1, 2), lse[:, :, 0, :n] / LOG2_E


def _launch(
    q: Float[Array, "b h n d"],
    k: Float[Array, "b m h _"],
    v: Float[Array, "b m h _"],
    bias: tuple[Float[Array, "b m 1"], ...],
    earlier: tuple[Array, ...],
    block_q: int,
    block_k: int,
) -> _Result:
    """Attends to the whole blocks of `k`. `bias` and `earlier` may each be empty."""
    b, h, n, d = q.shape
    key_block = pl.BlockSpec((None, None, block_k, d), lambda b, h, i, j: (b, h, j, 0))
    result_blocks = tuple(
        pl.BlockSpec((None, None, rows, block_q), lambda b, h, i, j: (b, h, 0, i))
        for rows in (d, 1)
    )
    return layout.call(
        _attend,
        grid=(b, h, n // block_q, k.shape[1] // block_k),
        in_specs=(
            pl.BlockSpec((None, None, block_q, d), lambda b, h, i, j: (b, h, i, 0)),
            key_block,
            key_block,
            (pl.BlockSpec((None, block_k, 1), lambda b, h, i, j: (b, j, 0)),) * len(bias),
            result_blocks[: len(earlier)],
        ),
        out_specs=result_blocks,
        out_shape=(
            jax.ShapeDtypeStruct((b, h, d, n), q.dtype),
            jax.ShapeDtypeStruct((b, h, 1, n), jnp.float32),
        ),
        scratch_shapes=[pltpu.VMEM((rows, block_q), jnp.float32) for rows in (d, 1, 1)],
        name="attention_biased" if bias else "attention_plain",
    )(q, head_major(k), head_major(v), bias, earlier)


def _attend(
    q: Ref,
    k: Ref,
    v: Ref,
    bias: tuple[Ref, ...],
    earlier: tuple[Ref, ...],
    out: Ref,
    lse: Ref,
    *sums: Ref,
) -> None:
    step = pl.program_id(3)

    @pl.when(step == 0)
    def start() -> None:
        # A finished result is a running one whose weights sum to 1.
        values = (earlier[0][...], earlier[1][...], 1) if earlier else (0, LOWEST_LOGIT, 0)
        for ref, value in zip(sums, values, strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    weighted, peak, total = (ref[...] for ref in sums)
    for keys in spans(k.shape[0], TPU_SCORE_KEYS):
        scores, values = dot(k[keys, :], q[...], (1, 1)), v[keys, :]
        if bias:
            scores += bias[0][keys, :]
        for few in spans(len(scores), _SOFTMAX_KEYS):
            new_peak = jnp.maximum(peak, scores[few].max(axis=0, keepdims=True))
            weights, decay = jnp.exp2(scores[few] - new_peak), jnp.exp2(peak - new_peak)
            weighted = weighted * decay + dot(values[few], weights.astype(v.dtype), (0, 0))
            peak, total = new_peak, total * decay + weights.sum(axis=0, keepdims=True)
    for ref, value in zip(sums, (weighted, peak, total), strict=True):
        ref[...] = value

    @pl.when(step == pl.num_programs(3) - 1)
    def finish() -> None:
        total = jnp.maximum(sums[2][...], LOWEST_SUM)
        out[...] = (sums[0][...] * (1 / total)).astype(out.dtype)
        lse[...] = sums[1][...] + jnp.log(total) * LOG2_E
