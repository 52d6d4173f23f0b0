"""The real VAEs at 480 x 832, compiled for H100s that are not here."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from tests import h100, programs
from uniaction_jax.model.layers import outline
from uniaction_jax.model.published import WAN21_VAE, WAN22_VAE
from uniaction_jax.model.vae import WanVae
from uniaction_jax.model.vae.codec import ENCODER_LEVELS, decode_to_bytes
from uniaction_jax.model.vae.streaming import Split, step
from uniaction_jax.parallel import Layout, spec, with_shardings

HEIGHT, WIDTH = 480, 832


def compile_window(config, count, half):
    """The programs' text, and the most memory that a device needs for a window."""
    mesh = Layout(sequence=count).mesh(h100.devices(count))
    vae, stride = with_shardings(outline(WanVae, config, jnp.bfloat16), mesh), config.stride[1]
    split = Split(HEIGHT // stride, count)
    if half == "decoder":
        networks, shape = (
            [decode_to_bytes],
            (1, split.padded_rows, WIDTH // stride, config.channels),
        )
    else:
        networks, shape = ENCODER_LEVELS, (4, split.padded_rows * stride, WIDTH, 3)

    def placed(x, axes=split.axes):
        sharding = jax.NamedSharding(mesh, spec(*axes, mesh=mesh))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    x, first = placed(jax.ShapeDtypeStruct((1, *shape), jnp.float32)), placed(jnp.bool_(True), ())
    text, memory = "", 0
    for network in networks:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            arguments = network, split, getattr(vae, half), x, first
            x, past = jax.tree.map(placed, step.eval_shape(*arguments, None))
            compiled, needed = programs.compile_for_h100(step.trace(*arguments, past))
        text, memory = text + compiled.as_text(), memory + needed
    return text, memory


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "half", "count", "gigabytes"),
    [
        (WAN21_VAE, "decoder", 1, 8),
        (WAN21_VAE, "decoder", 8, 1.5),
        (WAN21_VAE, "encoder", 1, 8),
        (WAN21_VAE, "encoder", 8, 1.5),
        (WAN22_VAE, "decoder", 8, 4),
    ],
)
def test_a_window_fits_and_only_attention_gathers(config, half, count, gigabytes):
    text, memory = compile_window(config, count, half)
    assert memory < gigabytes * 1e9
    assert ("collective-permute" in text) == (count > 1)
    assert not re.search("all-to-all|all-reduce", text)
    gathered = re.findall(r"= (.*?) all-gather(?:-start)?\(", text)
    sizes = [
        math.prod(map(int, dims.split(",")))
        for dims in re.findall(r"\[([\d,]+)]", "".join(gathered))
    ]
    assert bool(sizes) == (count > 1)
    assert max(sizes, default=0) <= 2 * 64 * 104 * 384  # the keys and values of one latent frame
