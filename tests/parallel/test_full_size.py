"""A14B at its real shapes, with abstract weights, for hardware that is not here."""

import math
import re

import jax
import pytest

from tests import commands, h100, programs
from uniaction_jax.configs import PRESETS
from uniaction_jax.estimates import flops
from uniaction_jax.estimates.cost import best_cost
from uniaction_jax.estimates.hardware import Hardware
from uniaction_jax.model.adapter import Adapter
from uniaction_jax.model.dit import DiT
from uniaction_jax.model.layers import outline
from uniaction_jax.plan import job_workload
from uniaction_jax.training.recipe import Recipe

COLLECTIVE = re.compile(
    r"= (.+?) (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
)
DEFAULT_POOL = 0.75 * h100.MEMORY_BYTES


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def trace(job, hardware, mesh_for, backend):
    """The job's step, under the layout that `auto` chooses, and the plan for it."""
    work, _ = job_workload(job)
    cost = best_cost(work, Hardware.named(hardware))
    mesh = mesh_for(cost.layout)
    if job == "generate":
        return programs.trace_pass(work, mesh, backend), work, cost
    config = Recipe.of(PRESETS["a14b"]()).stages[job]
    return programs.trace_update(work, job, config, mesh, backend, cost.remat), work, cost


def compiled_for_h100s(job, count):
    devices = h100.devices(count, hosts=math.ceil(count / 8))
    traced, work, cost = trace(job, f"h100x{count}", lambda x: x.mesh(devices), "pallas_gpu")
    compiled, memory = programs.compile_for_h100(traced)
    print(f"{job} on {count}: {memory / 1e9:.1f} GB; the plan says {cost.memory / 1e9:.1f}")
    assert memory == pytest.approx(cost.memory, rel=0.15)
    return compiled.as_text(), memory, work, cost


def array_shapes(text):
    return [tuple(map(int, sizes.split(","))) for sizes in re.findall(r"\[([\d,]+)]", text)]


def test_counts_reproduce_the_paper():
    work, _ = job_workload("generate")
    adapter = outline(Adapter, work.adapter, work.dit, work.dtype)
    assert round(flops.parameter_count(adapter) / 1e6) == 404
    added = [flops.action_flops(work.dit, work.adapter, 32_760, n).forward for n in (2, 80, 972)]
    assert [round(each / 1e12, 1) for each in added] == [0.1, 5.9, 72.9]
    assert round(flops.video_flops(work.dit, work.clip.tokens).forward / 1e12) == 1678


@pytest.mark.parametrize("count", [1, 8, slow(32)])
def test_a_pass_compiles_for_h100s_with_only_the_expected_collectives(count):
    text, memory, work, cost = compiled_for_h100s("generate", count)
    assert memory < DEFAULT_POOL
    assert "mosaic_gpu" in text
    found = COLLECTIVE.findall(text)
    assert {kind for _, kind in found} == ({"all-gather", "all-to-all"} if count > 1 else set())
    # Besides weights, only a head group's keys travel: never all the tokens at the full width.
    weights = {leaf.size for leaf in jax.tree.leaves(outline(DiT, work.dit, work.dtype))}
    weights |= {size // work.dit.layers for size in weights}
    sizes = {math.prod(shape) for shapes, _ in found for shape in array_shapes(shapes)}
    assert max(sizes - weights, default=0) < work.clip.tokens * work.dit.width / 4
    assert cost.layout.data == min(count, 2)


@pytest.mark.parametrize(
    ("stage", "count"), [slow("stage1", 1), ("stage2", 1), slow("stage1", 8), slow("stage2", 8)]
)
def test_an_update_compiles_within_an_h100s_memory(stage, count):
    _, memory, _, _ = compiled_for_h100s(stage, count)
    assert memory < Hardware.named("h100").device.memory


@pytest.mark.parametrize(
    ("job", "hardware"),
    [
        *(("generate", name) for name in ("v5p-2", "v6e-4", "v7x-1", "v5p-128", "v6e-256")),
        ("stage1", "v5p-128"),
        ("stage2", "v6e-256"),
        slow("stage2", "v5p-128"),
        slow("stage1", "v6e-256"),
    ],
)
def test_a_step_lowers_for_tpus(job, hardware):
    kind = hardware.partition("-")[0]
    traced, _, cost = trace(job, hardware, lambda x: programs.tpu_mesh(kind, x), "pallas_tpu")
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert cost.memory < Hardware.named(hardware).device.memory


@pytest.mark.parametrize(
    ("hardware", "fits"), [("v5e-8", "yes"), ("l40s", "yes"), ("v5e-1", "NO"), ("h100x8", "yes")]
)
def test_plan_says_whether_sampling_fits(capsys, hardware, fits):
    commands.run("plan", hardware)
    assert re.search(rf"^fits +{fits}", capsys.readouterr().out, re.MULTILINE)


def test_plan_refuses_what_it_cannot_know(capsys):
    assert "h100x8 or v5p-128" in commands.refusal(capsys, "plan", "gtx1080")
    assert "4 devices, not 8" in commands.refusal(capsys, "plan", "h100x8", mesh="data=4")
