"""Weights in and out: Orbax, and the PyTorch layouts through `uniaction_jax.convert`."""

from uniaction_jax.checkpoints.backbone import Backbone, model_family
from uniaction_jax.checkpoints.layouts.official_release import official_obstacles
from uniaction_jax.checkpoints.opening import (
    has_release,
    open_backbone,
    open_lora,
    open_release,
    split_strength,
)
from uniaction_jax.checkpoints.release import Release, ReleaseInfo
from uniaction_jax.checkpoints.saving import save_backbone, save_release

__all__ = [
    "Backbone",
    "Release",
    "ReleaseInfo",
    "has_release",
    "model_family",
    "official_obstacles",
    "open_backbone",
    "open_lora",
    "open_release",
    "save_backbone",
    "save_release",
    "split_strength",
]
