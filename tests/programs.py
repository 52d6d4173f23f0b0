"""Full-size programs with abstract weights, for devices that are not here."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from uniaction_jax.actions.elements import padding
from uniaction_jax.model.adapter import Adapter
from uniaction_jax.model.dit import DiT, Program
from uniaction_jax.model.first_frame import FirstFrame
from uniaction_jax.model.layers import outline
from uniaction_jax.model.text import batch_text
from uniaction_jax.parallel import spec, with_shardings
from uniaction_jax.sampling.sampler import dit_pass, prepare
from uniaction_jax.training.loss import Examples, Networks
from uniaction_jax.training.stages import TRAINS, StageLoss
from uniaction_jax.training.step import Microbatches, Stepper

# Each TPU's device kind, and the cores of one device.
TPUS = {
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5p", 2),
    "v6e": ("TPU v6 lite", 1),
    "v7x": ("TPU7x", 1),
}


def tpu_mesh(name, layout):
    kind, cores = TPUS[name]
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=cores, platform="tpu")
    return layout.abstract_mesh(device)


def _batched(tree, mesh, leading, *axes):
    sharding = jax.NamedSharding(mesh, spec(*axes, mesh=mesh))
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[1:]), x.dtype, sharding=sharding), tree
    )


def _on(mesh, tree):
    def place(x):
        return x.update(
            sharding=jax.NamedSharding(mesh, x.sharding.spec if x.sharding else jax.P())
        )

    return jax.tree.map(place, tree)


def _example(work):
    latents = jax.ShapeDtypeStruct((1, *work.clip.latent_shape, work.dit.out_channels), jnp.float32)
    text = batch_text([np.zeros((20, work.dit.text_width), np.float32)], work.dit.text_length)
    elements = padding(1, 1024) if work.adapter else None
    return Examples(latents, FirstFrame(latents), text, elements)


def trace_pass(work, mesh, backend):
    """One round of the sampler: a guidance pass in each slot of the mesh."""
    slots = mesh.shape["data"] * mesh.shape["fsdp"]
    dit = with_shardings(outline(DiT, work.dit, work.dtype), mesh)
    adapter = with_shardings(outline(Adapter, work.adapter, work.dit, work.dtype), mesh)
    example = _batched(_example(work), mesh, (slots,), "batch")
    timestep = _batched(np.zeros(1, np.float32), mesh, (slots,), "batch")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        context = prepare.eval_shape(dit, example.text, example.elements, adapter, work.clip)
        context = _on(mesh, context)
        arguments = (example.latents, timestep, example.first_frame, context, adapter)
        return dit_pass.trace(dit, *arguments, Program(work.clip, backend))


def trace_update(work, stage, config, mesh, backend, remat):
    """One training update, with all its micro-batches."""
    slots = mesh.shape["data"] * mesh.shape["fsdp"]
    loss = StageLoss(TRAINS[stage], Program(work.clip, backend, remat), work.dtype)
    stepper = Stepper(loss, config.optimiser.build(config.updates), work.clips, seed=0, shift=5.0)
    frozen = Networks(with_shardings(outline(DiT, work.dit, work.dtype), mesh))
    batch = Microbatches(_example(work), np.zeros(1, np.int32))
    batch = _batched(batch, mesh, (-(-work.clips // slots), slots), None, "batch")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = Stepper.start.eval_shape(stepper, with_shardings(work.trained, mesh))
        state = _on(mesh, state)
        return Stepper.update.trace(stepper, state, frozen, batch, 0)


def compile_for_h100(traced):
    """The program, and the bytes that a device needs for it with all its arguments resident."""
    # With no card to tune on, XLA would spend most of its time on Triton products, not cuBLAS's.
    options = {"xla_gpu_enable_triton_gemm": False}
    compiled = traced.lower(lowering_platforms=("cuda",)).compile(options)
    arguments = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(traced.in_avals)
    )
    memory = compiled.memory_analysis()
    fresh = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return compiled, arguments + fresh
