"""Camera poses as the keys that would fly them. Camera axes: x right, y down, z forward.

Keys have no speed, and there is none for rising or rolling, so those are lost.
"""

import io
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from uniaction_jax.actions.builders import camera
from uniaction_jax.actions.condition import DEFAULT_FPS, Condition
from uniaction_jax.actions.families import CAMERA
from uniaction_jax.actions.projection import rigid, rotation_vectors
from uniaction_jax.actions.tracks import check_length

MIN_SPEED = 0.05  # the poses' units of length, a second
MIN_TURN = 3.0  # degrees a second
# A key counts once the camera travels within 67.5 degrees of its direction: eight even sectors.
MIN_SHARE = np.sin(np.pi / 8)
MEDIAN_INTERVALS = 5  # removes jitter, and leaves the moment of a change where it is
REALESTATE_COLUMNS = 19


class TimedPoses(NamedTuple):
    camera_to_world: Float[np.ndarray, "poses 4 4"]
    seconds: Float[np.ndarray, "poses"] | None  # from the first pose, if the file tells


def camera_path(
    poses: ArrayLike | str | os.PathLike[str],
    *,
    fps: float | None = None,
    video_fps: float = DEFAULT_FPS,
    min_speed: float = MIN_SPEED,
    min_turn: float = MIN_TURN,
) -> Condition:
    """Keys from camera-to-world matrices (poses, 4, 4), their .npy, or a RealEstate10K .txt.

    `fps` is the poses' rate, by default a file's own timestamps or else `video_fps`. Travel slower
    than `min_speed` (the poses' units a second) and turns under `min_turn` (degrees a second)
    press no key.
    """
    if isinstance(poses, str | os.PathLike):
        path = parse_camera_path(Path(poses).expanduser().read_bytes(), str(poses))
    else:
        path = TimedPoses(rigid(poses, "A camera pose"), None)
    if not (video_fps > 0 and (fps is None or fps > 0)):
        raise ValueError(f"Frame rates must be positive, not {fps} and {video_fps}.")
    seconds = path.seconds
    if fps or seconds is None:
        seconds = np.arange(len(path.camera_to_world)) / (fps or video_fps)
    frames = int(seconds.max(initial=0) * video_fps + 1e-6) + 1
    check_length(frames)
    times = np.arange(frames) / video_fps
    return keys_between(path.camera_to_world, seconds, times, min_speed, min_turn)


def parse_camera_path(content: bytes, name: str) -> TimedPoses:
    """An .npy of camera-to-world matrices, or RealEstate10K's lines of world-to-camera ones."""
    try:
        if name.lower().endswith(".npy"):
            return TimedPoses(rigid(np.lib.format.read_array(io.BytesIO(content)), "A pose"), None)
        lines = [line.split() for line in content.decode("utf-8-sig").splitlines()]
        rows = list(itertools.dropwhile(lambda cells: len(cells) < 2, filter(None, lines)))
        if {len(row) for row in rows} != {REALESTATE_COLUMNS}:
            raise ValueError(f"After the URL, each line needs {REALESTATE_COLUMNS} numbers.")
        table = np.array(rows, np.float64)
        world2cam = rigid(table[:, -12:].reshape(-1, 3, 4), "A pose")
        return TimedPoses(np.linalg.inv(world2cam), (table[:, 0] - table[0, 0]) / 1e6)
    except ValueError as error:
        raise ValueError(
            f"{name} is neither an .npy of camera poses nor a RealEstate10K file: {error}"
        ) from error


def keys_between(
    camera_to_world: Float[np.ndarray, "poses 4 4"],
    seconds: Float[np.ndarray, "poses"],
    times: Float[np.ndarray, "frames"],
    min_speed: float = MIN_SPEED,
    min_turn: float = MIN_TURN,
) -> Condition:
    """The keys of each interval between `times`, for poses taken at `seconds`."""
    if len(times) < 2 or camera_to_world.ndim != 3 or not (np.diff(seconds) > 0).all():
        raise ValueError("A camera path needs poses in order of time, over two frames or more.")
    covered = np.pad(steps(camera_to_world).cumsum(axis=0), ((1, 0), (0, 0)))
    rates = np.diff([np.interp(times, seconds, axis) for axis in covered.T]) / np.diff(times)
    padded = np.pad(rates, ((0, 0), (MEDIAN_INTERVALS // 2,) * 2), "edge")
    x, y, z, pitch, yaw, _ = np.median(sliding_window_view(padded, MEDIAN_INTERVALS, axis=1), -1)
    moving = np.maximum(min_speed, MIN_SHARE * np.linalg.norm([x, y, z], axis=0))
    turning = np.maximum(min_turn, MIN_SHARE * np.hypot(pitch, yaw))
    pressed = np.vstack([[z, -x, -z, x] > moving, [pitch, -pitch, -yaw, yaw] > turning])
    return camera([list(itertools.compress(CAMERA.identities, keys)) for keys in pressed.T])


def steps(camera_to_world: Float[np.ndarray, "poses 4 4"]) -> Float[np.ndarray, "poses-1 6"]:
    """Each step in the camera's own frame: its shift, then its rotation vector in degrees."""
    axes, places = camera_to_world[:, :3, :3], camera_to_world[:, :3, 3:]
    if not (np.allclose(axes.mT @ axes, np.eye(3), atol=1e-2) and np.isfinite(places).all()):
        raise ValueError("A camera pose is not a rotation and a finite shift. Check the matrices.")
    shift, turn = axes[:-1].mT @ np.diff(places, axis=0), axes[:-1].mT @ axes[1:]
    return np.hstack([shift[..., 0], np.degrees(rotation_vectors(turn))])
