"""The tiny checkpoints, loaded once in each test process."""

import functools

import numpy as np

from tests.goldens import I2V, I2V_RELEASE, INPUTS, TI2V, TI2V_RELEASE, channels_last, expected
from uniaction_jax import UniActionPipeline, checkpoints, conditions
from uniaction_jax.actions import FAMILIES
from uniaction_jax.model.config import Clip
from uniaction_jax.parallel import Layout

CLIP, TI2V_CLIP = Clip(81, 48, 80, (4, 8, 8)), Clip(81, 64, 96, (4, 16, 16))
FOLDERS = {"i2v": (I2V, I2V_RELEASE), "ti2v": (TI2V, TI2V_RELEASE)}
FAMILY_NAMES = ("force", "camera", "hand", "robot")
IMAGE = INPUTS / "first-frame.png"
ONE_DEVICE = "data=1"


@functools.cache
def opened(model="i2v"):
    return checkpoints.open_models(*FOLDERS[model])


@functools.cache
def loaded(model="i2v", mesh=ONE_DEVICE, dtype="float32", merged=True):
    """The mesh, the DiT and the adapter."""
    (backbone, release), mesh = opened(model), Layout.parse(mesh).mesh()
    dit = backbone.load_dit(mesh, dtype, [release.stage1] if merged else [])
    return mesh, dit, release.load_adapter(mesh, dtype)


@functools.cache
def pipeline(model="i2v", mesh=ONE_DEVICE, **options):
    return UniActionPipeline.from_pretrained(*FOLDERS[model], mesh=mesh, **options)


def condition(family):
    return conditions.load_condition(INPUTS / f"{family}.npz")


def resolved(action, clip=CLIP):
    size = (clip.height, clip.width)
    return action.resolve(clip.num_frames, size, size)


def elements(family, clip=CLIP):
    return resolved(condition(family), clip).elements(FAMILIES)


def text(name="prompt"):
    return expected("text")[f"{name}_context"]


def first_frame(model="i2v"):
    if model == "ti2v":
        return channels_last(expected("ti2v_vae")["first_frame_latents"])
    return channels_last(expected("vae")["y"][4:])


def short_pose(family, frames):
    """The start of a golden pose."""
    with np.load(INPUTS / f"{family}.npz") as file:
        return conditions.pose(family, file["uv"][:frames], file["visible"][:frames])
