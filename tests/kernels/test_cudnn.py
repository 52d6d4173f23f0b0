"""The merging around cuDNN, with JAX's own wrapper running over stand-ins for its two calls."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as library

from tests.kernels.cases import BFLOAT16, BIASES, Case, assert_solves, full_size, through_the_vjp


def logits_of(q, k, scale):
    return jnp.einsum("bnhd,bmhd->bhnm", q, k, preferred_element_type=jnp.float32) * scale


def library_forward(q, k, v, *_, scale, **options):
    logits = logits_of(q, k, scale)
    out = jnp.einsum("bhnm,bmhd->bnhd", jax.nn.softmax(logits), v)
    return out.astype(q.dtype), jax.nn.logsumexp(logits, axis=-1)


def library_backward(q, k, v, *rest, scale, **options):
    """As every flash backward does, this trusts the log-sum-exp and output that it is given."""
    lse, out, d_out = rest[-3:]
    weights = jnp.exp(logits_of(q, k, scale) - lse[..., None])
    offset = jnp.einsum("bnhd,bnhd->bhn", out, d_out, preferred_element_type=jnp.float32)
    d_logits = weights * (logits_of(d_out, v, 1) - offset[..., None]) * scale
    dq = jnp.einsum("bhnm,bmhd->bnhd", d_logits, k)
    dk, dv = (jnp.einsum("bhnm,bnhd->bmhd", *pair) for pair in ((d_logits, q), (weights, d_out)))
    return [x.astype(q.dtype) for x in (dq, dk, dv)]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91200)


@pytest.mark.parametrize(
    "case", [Case(31, 45, 20, d=12, biases=BIASES, h=2), Case(9, 20, 0), Case(9, 0, 20)], ids=str
)
def test_the_merged_parts_match_float64(case, monkeypatch):
    for name, call in (("fwd", library_forward), ("bwd", library_backward)):
        primitive = f"_dot_product_attention_{name}_p_wrapper"
        monkeypatch.setattr(library, primitive, SimpleNamespace(bind=call))
    assert_solves(partial(through_the_vjp, "cudnn"), case, BFLOAT16, jnp.bfloat16)


def test_a_training_step_calls_the_library_once_each_way():
    traced = jax.jit(partial(through_the_vjp, "cudnn")).trace(*full_size())
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"__cudnn\$(\w+)", text) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
