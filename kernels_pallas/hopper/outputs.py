"""The forward kernel: 128 queries a thread block, against a stream of keys and values."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.hopper import pipeline
from kernels_pallas.hopper.wgmma import (
    ROWS,
    accumulate,
    each_column,
    each_row,
    full,
    with_products,
)
from kernels_pallas.keys import (
    LOG2_E,
    LOWEST_LOGIT,
    LOWEST_SUM,
    Keys,
    PerQuery,
    Queries,
    Ref,
    merge_parts,
)
from kernels_pallas.tiles import HopperTiles, hopper_tiles

# The unnormalised output, the last block's weights (not yet in it), and each row's largest
# base-2 logit and sum of weights.
type _State = tuple[Array, Array, Array, Array]


def forward(q: Queries, keys: Keys, tiles: HopperTiles | None = None) -> tuple[Queries, PerQuery]:
    tile = (tiles or hopper_tiles()).forward
    parts = pipeline.count_parts(q, keys.k.shape[1], tile)
    plain, biased = pipeline.key_streams(keys, parts, tile)
    compute = partial(_attend, q.shape[-1] ** -0.5 * LOG2_E, plain.steps, biased.steps)
    (out,), (lse,) = pipeline.launch(
        compute, [q], [], [plain, biased], name="attention", results=(1, 1), parts=parts, tile=tile
    )
    return merge_parts(out.astype(q.dtype), lse)


def _attend(
    scale: float, plain_steps: int, biased_steps: int, group: pipeline.Warpgroup
) -> tuple[list[Array], list[Array]]:
    (q,), keys, values = group.rows, group.first, group.second
    steps = plain_steps + biased_steps

    def softmax(
        biased: bool, step: Array | int, scores: Array, peak: Array, total: Array
    ) -> tuple[Array, Array, Array]:
        keys.release(step)
        if biased:
            bias = group.numbers.take(step - plain_steps)
            logits = scores * scale + each_column(bias.at[0], scores)
            group.numbers.release(step - plain_steps)
            new_peak = jnp.maximum(peak, logits.max(axis=1))
        else:
            # Scaling after the maximum leaves one fused multiply-add for each score.
            logits = scores * scale
            new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
        weights = jnp.exp2(logits - each_row(new_peak, logits))
        return weights, new_peak, total * jnp.exp2(peak - new_peak) + weights.sum(axis=1)

    def advance(biased: bool, step: Array, state: _State) -> _State:
        """One turn: this block's scores, then the last block's values, under this softmax."""
        out, weights, peak, total = state
        k, v = keys.take(step), values.at(step - 1)
        group.await_turn()

        def with_scores(scores: Ref) -> tuple[Array, ...]:
            def meanwhile(_: Array, peak: Array, total: Array) -> tuple[Array, ...]:
                group.pass_turn()
                ready = plgpu.wgmma_accumulator_load(scores, wait_n=1)
                results = lax.optimization_barrier(softmax(biased, step, ready, peak, total))
                # A wait here stops ptxas from awaiting the second product ahead of the softmax.
                values.take(step)
                return results

            return accumulate([(out, weights, v)], meanwhile, (full(weights.shape, 0), peak, total))

        out, weights, new_peak, total = with_products([(q, k)], with_scores)
        values.release(step - 1)
        # The maximum soon stops rising, and a product that is predicated off draws no power.
        rescaled = out * each_row(jnp.exp2(peak - new_peak), out)
        out = jnp.where(each_row(new_peak > peak, out), rescaled, out)
        return out, weights.astype(jnp.bfloat16), new_peak, total

    scores = with_products([(q, keys.take(0))], lambda scores: scores[...])
    start = full((ROWS,), LOWEST_LOGIT), full((ROWS,), 0)
    weights, peak, total = softmax(plain_steps == 0, 0, scores, *start)
    values.take(0)
    state = full(q.shape, 0), weights.astype(jnp.bfloat16), peak, total
    for biased, first, last in ((False, 1, plain_steps), (True, max(plain_steps, 1), steps)):
        if first < last:
            state = lax.fori_loop(first, last, partial(advance, biased), state)
    out, weights, peak, total = state
    (out,) = accumulate([(out, weights, values.at(steps - 1))])
    values.release(steps - 1)
    total = jnp.maximum(total, LOWEST_SUM)
    return [out * each_row(1 / total, out)], [peak / LOG2_E + jnp.log(total)]
