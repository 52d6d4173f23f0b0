"""Check the built-in estimators on clips with known motion, made from photos and saved as H.264.

python -m benchmarks.estimators PHOTO... [--size 480 832] [--frames 81]
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tests.evaluation.clips import moving_camera, sliding_disc
from uniaction_jax import evaluation, media
from uniaction_jax.actions import conditions
from uniaction_jax.media.images import Frames, Picture


def encoded(frames: Frames) -> Frames:
    with tempfile.TemporaryDirectory() as folder:
        media.write_video(Path(folder, "clip.mp4"), frames, 16)
        return media.read_video(Path(folder, "clip.mp4")).frames


def objects(photo: Picture, num_frames: int, angle: float) -> Iterator[tuple[str, float]]:
    """The photo's most detailed part slides over the photo turned upside down."""
    size, background = photo.shape[:2], np.ascontiguousarray(photo[::-1, ::-1])
    detail = photo[: size[0] // 8 * 8, : size[1] // 8 * 8].reshape(8, size[0] // 8, 8, -1)
    cell = np.unravel_index(
        np.abs(np.diff(detail / 1, axis=1)).mean((1, 3))[2:6, 2:6].argmax(), (4, 4)
    )
    centre = (np.array(cell[::-1]) + 2.5) / 8
    reach = 0.25 * size[0] * np.array([np.cos(angle), np.sin(angle)])
    offsets = np.sin(np.linspace(0, np.pi / 2, num_frames))[:, None] * reach
    pan = np.array([0.1, 0.05]) * size[0] / num_frames
    force = conditions.force(centre, centre + 0.5 * reach / size[::-1]).track("force")
    for name, moves in (("force, under a pan", offsets), ("force, the pan alone", 0 * offsets)):
        clip = encoded(sliding_disc(background, photo, centre, moves, pan=pan))
        yield name, evaluation.score_force_video(clip, force)["score"]
    spread = 0.05 * size[0] * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
    uv = centre + (spread + offsets[:, None]) / size[::-1]
    pose = conditions.pose("points", uv).track("points")
    for name, moves in (("pose, followed", offsets), ("pose, standing still", 0 * offsets)):
        clip = encoded(sliding_disc(background, photo, centre, moves))
        yield name, evaluation.pose_score(pose, evaluation.track_points(clip, pose), size)["score"]


def cameras(photo: Picture, num_frames: int) -> Iterator[tuple[str, float]]:
    null = evaluation.estimate_camera_path(encoded(np.stack([photo] * num_frames)))
    for key in "WAIL":
        held = evaluation.estimate_camera_path(encoded(moving_camera(photo, key, num_frames, 0.25)))
        yield "camera, its key", evaluation.camera_score(held, null, key, num_frames)["score"]
        if key == "A":
            yield (
                "camera, A taken for J",
                evaluation.camera_score(held, null, "J", num_frames)["score"],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--size", nargs=2, type=int, default=(480, 832))
    parser.add_argument("--frames", type=int, default=81)
    arguments, scores = parser.parse_args(), defaultdict(list)
    for index, path in enumerate(arguments.photos):
        photo = media.cover_and_crop(media.read_image(path), arguments.size)
        angle = 0.4 + 2.4 * index
        for name, score in (
            *objects(photo, arguments.frames, angle),
            *cameras(photo, arguments.frames),
        ):
            scores[name].append("undefined" if score is None else f"{score:.3f}")
    for name, values in scores.items():
        print(f"{name:24}", *values)


if __name__ == "__main__":
    main()
