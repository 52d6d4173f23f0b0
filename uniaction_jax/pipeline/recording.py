"""Writing a video with the record of how it was made, and keeping its latents if that fails."""

import collections
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from uniaction_jax import media
from uniaction_jax.actions import Condition, conditions
from uniaction_jax.media.images import Picture
from uniaction_jax.parallel.hosts import is_writer
from uniaction_jax.pipeline.denoising import Latents
from uniaction_jax.pipeline.request import Request, Shot
from uniaction_jax.settings import Settings

VERSION = 1  # of the record, in videos and in files of latents
OVERLAY_CRF = 17


def record(request: Request, shot: Shot, model: dict[str, Any]) -> dict[str, Any]:
    """All that makes the video again but the image itself. It names no folder of this machine."""
    named = isinstance(request.image, str | os.PathLike)
    return {
        "version": VERSION,
        "software": f"uniaction-jax {importlib.metadata.version('uniaction-jax')}",
        "image": {
            "name": Path(str(request.image)).name if named else None,
            "sha256": hashlib.sha256(shot.image.tobytes()).hexdigest(),
        },
        "prompt": shot.prompt,
        "condition": conditions.to_json(request.condition or Condition()),
        "settings": dataclasses.asdict(shot.settings()),
        "fps": shot.fps,
        "model": model,
    }


def essentials(made: dict[str, Any]) -> list[Any]:
    """The parts of a record that say which video it is, as opposed to where it was computed."""
    made = json.loads(json.dumps(made))
    model, image = made.get("model", {}), made.get("image", {})
    return [
        *(made.get(name) for name in ("prompt", "condition", "settings")),
        *(model.get(name) for name in ("base_model", "loras", "quantize")),
        *(model.get(name) for name in ("checkpoint", "checkpoint_fingerprint")),
        image.get("sha256"),
    ]


def read_request(video: str | os.PathLike[str]) -> tuple[str, Condition | None, Settings]:
    """The prompt, action and settings that made a video."""
    made = media.read_metadata(video)
    if made is None or made.get("version") != VERSION:
        raise ValueError(f"{video} holds no record of how it was made that this version can read.")
    condition = conditions.from_json(made["condition"]) or None
    return made["prompt"], condition, Settings(**made["settings"])


def write(
    frames: Iterator[Picture], paths: Sequence[Path], shot: Shot, made: dict[str, Any]
) -> None:
    """Every host draws the frames, since decoding takes them all; one host writes."""
    if not paths or not is_writer():
        collections.deque(frames, maxlen=0)
        return
    video, *overlays = paths
    try:
        media.write_video(video, frames, shot.fps, made)
    except OSError:
        collections.deque(frames, maxlen=0)  # the other hosts are waiting in the decoder
        raise
    for overlay in overlays:
        with media.stream_video(video) as (written, _):
            drawn = media.draw_overlay(written, shot.action, shot.families)
            media.write_video(overlay, drawn, shot.fps, made, crf=OVERLAY_CRF)


@contextmanager
def keeping_latents(
    clips: Sequence[Latents], paths: Sequence[Path], made: dict[str, Any]
) -> Iterator[None]:
    """If the body fails, save the clips sampled by then, and say how to finish."""
    try:
        yield
    except BaseException as error:
        sound = [latents for latents in clips if np.isfinite(latents).all()]
        if sound and is_writer():
            kept = _save_latents(sound, [path.parent for path in paths[:1]], made)
            error.add_note(
                f"The sampled latents are kept. To finish, run: uniaction decode {kept} "
                "--base-model MODEL --output VIDEO.mp4"
            )
        raise


def _save_latents(clips: Sequence[Latents], folders: Sequence[Path], made: dict[str, Any]) -> str:
    """Beside the video if that can be done, else in the temporary folder."""
    folder = folders[0] if folders else None
    try:
        with tempfile.NamedTemporaryFile(
            dir=folder, prefix="latents-", suffix=".npz", delete=False
        ) as file:
            np.savez(file, latents=np.stack(clips), record=json.dumps(made))
    except OSError:
        if folder is None:
            raise
        return _save_latents(clips, [], made)
    return file.name


def read_latents(path: str | os.PathLike[str]) -> tuple[list[Latents], dict[str, Any]]:
    """What `keeping_latents` saved: each clip's latents, and the record."""
    try:
        with np.load(path) as file:
            clips, made = list(file["latents"]), json.loads(file["record"].item())
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a file of latents that `generate` kept.") from error
    if made["version"] != VERSION:
        raise ValueError(f"{path} was written by a newer uniaction-jax. Upgrade to read it.")
    return clips, made
