"""Checks and times the attention kernel, and then A14B passes with random weights.

    python -m benchmarks.one_device

It needs one accelerator, JAX and Flax, and no weights or network. On a CPU the sizes are reduced.
"""

import dataclasses
import time

import jax

from benchmarks import attention
from benchmarks.timing import seconds_each
from benchmarks.workloads import Scale, relative_error, scale_here, step
from uniaction_jax import runtime
from uniaction_jax.estimates.flops import action_flops, video_flops
from uniaction_jax.model.dit import Program
from uniaction_jax.model.quantize import choose_format, quantize
from uniaction_jax.parallel import Layout

ELEMENTS = {"no action": 0, "force": 2, "camera": 80, "robot": 500, "hand": 972}
TOLERANCE = 3e-2  # between two bfloat16 runs of two blocks


def check_against_xla(scale: Scale) -> None:
    """Two full-width blocks on the whole clip, through the chosen kernel and through XLA."""
    mesh = Layout().mesh()
    shallow = dataclasses.replace(scale, dit=dataclasses.replace(scale.dit, layers=2))
    networks = shallow.random_networks(mesh)
    ours, reference = (
        step(*networks, mesh, Program(scale.clip(), backend), [ELEMENTS["hand"]])()
        for backend in (scale.backend, "xla")
    )
    error = relative_error(ours, reference)
    print(f"Two blocks through {scale.backend} differ from xla by {error:.1e}")
    if not error < TOLERANCE:
        raise SystemExit("The model's results are wrong, so it is not timed.")


def time_passes(scale: Scale) -> None:
    mesh, program = Layout().mesh(), Program(scale.clip(), scale.backend)
    dit, adapter = scale.random_networks(mesh)
    tokens = program.clip.tokens
    passes = {name: step(dit, adapter, mesh, program, [n]) for name, n in ELEMENTS.items()}
    seconds, plain = seconds_each(passes, rounds=3), video_flops(scale.dit, tokens).forward
    print(f"A pass of {tokens:,} tokens at width {scale.dit.width}, in {scale.dtype}")
    print("action       seconds  TFLOP/s  added time  added FLOPs")
    for name, taken in seconds.items():
        added = action_flops(scale.dit, scale.adapter, tokens, ELEMENTS[name]).forward
        print(
            f"{name:12} {taken:7.3f} {(plain + added) / taken / 1e12:8.3g} "
            f"{taken / seconds['no action'] - 1:11.1%} {added / plain:12.1%}"
        )
    print(f"A guided step with a force: {seconds['force'] + seconds['no action']:.2f} s")
    if narrow := choose_format("auto"):
        exact = passes["force"]()
        del passes
        with jax.set_mesh(mesh):
            fast = step(quantize(dit, narrow), adapter, mesh, program, [ELEMENTS["force"]])
        taken = seconds_each({narrow: fast}, rounds=3)[narrow]
        print(
            f"With {narrow}: {taken:.3f} s, {seconds['force'] / taken:.2f}x; "
            f"the velocity differs by {relative_error(fast(), exact):.1e}"
        )
    if memory := jax.devices()[0].memory_stats():
        print(f"Peak memory: {memory['peak_bytes_in_use'] / 1e9:.1f} GB")


def main() -> None:
    runtime.claim_gpu_memory()
    start, scale = time.perf_counter(), scale_here()
    attention.compare(
        attention.CPU_SIZES if jax.default_backend() == "cpu" else attention.SIZES[:3]
    )
    check_against_xla(scale)
    time_passes(scale)
    print(f"All in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
