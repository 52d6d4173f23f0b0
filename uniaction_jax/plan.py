"""What a job on a published model costs on named hardware."""

import math

from uniaction_jax.actions import FAMILIES
from uniaction_jax.configs import PRESETS
from uniaction_jax.estimates.cost import Cost, Workload, best_cost, bytes_a_device
from uniaction_jax.estimates.hardware import GB, Hardware
from uniaction_jax.model.adapter import AdapterConfig
from uniaction_jax.model.config import Clip
from uniaction_jax.model.layers import outline
from uniaction_jax.model.published import A14B, TI2V_5B, UMT5_XXL, WAN21_VAE, WAN22_VAE
from uniaction_jax.model.text_encoder import TextEncoder
from uniaction_jax.runtime import resolve_dtype
from uniaction_jax.sampling import Schedule
from uniaction_jax.training.recipe import Recipe, apply_changes
from uniaction_jax.training.stages import workload

BACKBONES = {"a14b": (A14B, WAN21_VAE), "ti2v_5b": (TI2V_5B, WAN22_VAE)}
JOBS = ("generate", "stage1", "stage2", "distil", "backbone")
HAND_ELEMENTS = 972  # the largest official action


def job_workload(
    job: str, model: str = "a14b", passes: int = 2, dtype: str = "bfloat16", **changes: object
) -> tuple[Workload, int]:
    """One step of a job under the official recipe with `changes`, and how many steps it has."""
    for name, value, known in (("job", job, JOBS), ("model", model, BACKBONES)):
        if value not in known:
            raise ValueError(f"Unknown {name} {value!r}. Use one of {', '.join(known)}.")
    if passes < 1:
        raise ValueError(f"passes is {passes}, but must be at least 1.")
    config = PRESETS[model]()
    changes["stages"] = config.stages if job == "generate" else job
    recipe = Recipe.of(apply_changes(config, changes))
    dit, codec = BACKBONES[model]
    clip = Clip(recipe.num_frames, recipe.height, recipe.width, codec.stride)
    adapter = AdapterConfig(FAMILIES, recipe.lora, math.log(recipe.reference_count))
    if job == "generate":
        work = Workload(dit, adapter, clip, resolve_dtype(dtype), passes, HAND_ELEMENTS)
        return work, Schedule().steps
    work = workload(job, recipe, dit, adapter, clip, resolve_dtype(dtype), HAND_ELEMENTS)
    return work, recipe.stages[job].updates


def report(work: Workload, steps: int, hardware: Hardware, mesh: str = "auto") -> dict[str, str]:
    """The plan, as labelled lines."""
    cost = best_cost(work, hardware, mesh)
    if cost.layout.size != hardware.count:
        raise ValueError(f"The mesh {mesh} has {cost.layout.size} devices, not {hardware.count}.")
    limit = hardware.device.memory
    lines = {
        "devices": str(hardware.count),
        "mesh": str(cost.layout),
        "memory a device": (
            f"{cost.memory / GB:.1f} GB of {limit / GB:.1f} GB usable ({cost.weights / GB:.1f} "
            f"weights and state, {cost.activations / GB:.1f} activations)"
        ),
        "fits": "yes" if cost.memory <= limit else "NO: use more devices or a smaller clip",
    }
    if work.trained is None:
        lines["text encoder"] = f"{_text_encoder_bytes(work, cost) / GB:.1f} GB more, while in use"
    else:
        lines["remat"] = cost.remat
    return lines | {
        "communication": f"{cost.received / GB:.1f} GB received by each device a step",
        "estimated time": f"{cost.seconds:.2f} s a step; {_duration(steps * cost.seconds)} "
        f"for {steps:,} steps",
    }


def _text_encoder_bytes(work: Workload, cost: Cost) -> int:
    shapes = outline(TextEncoder, UMT5_XXL, work.dtype)
    return bytes_a_device(shapes, cost.layout)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"
