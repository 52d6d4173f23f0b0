"""The toy world as an ordinary dataset: videos, action files and a table."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uniaction_jax import media
from uniaction_jax.actions import conditions
from uniaction_jax.progress import track
from uniaction_jax.toy import world
from uniaction_jax.toy.rendering import render
from uniaction_jax.toy.scenes import FPS, PROMPTS, Scene

TABLE = "clips.csv"
_CRF = 12
_STRANGE_PROMPTS = 32


class Share(NamedTuple):
    script: world.Script
    clips: int  # in every hundred
    labelled: bool = True


# Clips with no action file teach only the backbone, as Wan has seen more than UniAction's data.
# So stage 2 never sees a late force, or two families at once.
MIX = (
    Share(world.force, 21),
    Share(world.camera, 14),
    Share(world.camera_sequence, 6),
    Share(world.hand, 21),
    Share(world.robot, 20),
    Share(world.late_force, 11, labelled=False),
    Share(world.force_and_camera, 4, labelled=False),
    Share(world.still, 3, labelled=False),
)
_TURNS = [share for share in MIX for _ in range(share.clips)]


def training_clip(number: int) -> tuple[Scene, bool]:
    """The dataset's scene of this number, and whether its action is given."""
    script, _, labelled = _TURNS[number * 37 % len(_TURNS)]  # a stride, so that a few are a mix
    return world.training_scene(script, number), labelled


def write_dataset(folder: Path, clips: int) -> None:
    (folder / "clips").mkdir(parents=True)
    with (folder / TABLE).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "prompt", "condition"])
        for number in track(range(clips), "Rendering"):
            scene, labelled = training_clip(number)
            video, action = f"clips/{number:05d}.mp4", f"clips/{number:05d}.npz"
            media.write_video(folder / video, render(scene), FPS, crf=_CRF)
            if labelled:
                conditions.save_condition(folder / action, scene.action)
            table.writerow([video, _prompt(scene, number), action if labelled else ""])


def _prompt(scene: Scene, number: int) -> str:
    """Every third clip has a jumble of words, so that the model does not depend on the prompt."""
    if number % 3:
        return scene.cast.prompt
    random = np.random.default_rng(number // 3 % _STRANGE_PROMPTS)
    words = [*" ".join(PROMPTS).split(), *["something"] * 30]
    return " ".join(random.choice(words, random.integers(1, 14))[:11])
