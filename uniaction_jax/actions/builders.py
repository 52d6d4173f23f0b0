"""Conditions from what people have: arrows, key presses and tracked points."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from uniaction_jax.actions.condition import Condition
from uniaction_jax.actions.families import CAMERA, FORCE, HAND, ROBOT
from uniaction_jax.actions.geometry import inside
from uniaction_jax.actions.tracks import Forces, Keys, Pose, Track, check_length

_UP, _DOWN, _LEFT, _RIGHT = (0.5, 0.24), (0.5, 0.76), (0.24, 0.5), (0.76, 0.5)
_KEY_PLACES = np.array([_UP, _LEFT, _DOWN, _RIGHT, _UP, _DOWN, _LEFT, _RIGHT], np.float32)
_MEDIAPIPE_POINTS, _MEDIAPIPE_WRIST_AND_TIPS = 21, [0, 4, 8, 12, 16, 20]
_LEAST_CONFIDENCE = 0.5
_PIXELS_HINT = "For pixels, say so: pixels=True in Python or in the file, or --pixels."


def force(start: ArrayLike, end: ArrayLike, frame: int = 0, *, pixels: bool = False) -> Condition:
    """A push on the point `start` towards `end`, each (x, y) from the image's top left corner."""
    ends = [_numbers(point, "A force's start and end") for point in (start, end)]
    if any(point.shape != (2,) or not np.isfinite(point).all() for point in ends):
        raise ValueError(f"A force's ends are each two numbers, not {ends[0]} and {ends[1]}.")
    if not pixels and not inside(np.stack(ends)).all():
        raise ValueError(
            f"The force from {ends[0]} to {ends[1]} leaves the image: coordinates are fractions "
            f"from 0 to 1. {_PIXELS_HINT}"
        )
    if pixels:
        _refuse_fractions(FORCE.name, np.stack(ends))
    if (ends[0] == ends[1]).all():
        raise ValueError("A force's start and end are the same point. Move its end.")
    if not isinstance(frame, int | float | np.number) or frame % 1 or frame < 0:
        raise ValueError(f"A force's frame is a whole number from 0 up, not {frame!r}.")
    frame = int(frame)
    check_length(frame + 1)
    uv = np.full((frame + 1, 2, 2), np.nan, np.float32)
    uv[frame] = ends
    return Condition((Forces(FORCE.name, uv, in_pixels=pixels),))


def camera(keys: str | Sequence[Iterable[str]]) -> Condition:
    """Camera keys: W/S move forward and back, A/D sideways, I/K look up and down, J/L turn.

    "W" holds a key throughout. "W:40,W+L:20,-:10,S" gives chords and how many intervals between
    frames each lasts; "-" is no key, and a last chord with no count is held to the end.
    A list gives the keys of each interval in turn.
    """
    if isinstance(keys, str):
        chords, counts = zip(*(_segment(text, keys) for text in keys.split(",")), strict=True)
    else:
        chords, counts = tuple(keys), (1,) * len(keys)
    if None in counts[:-1]:
        raise ValueError(
            f"In the keys {keys!r}, only the last chord can go without a count. Write "
            "'W:40,L:40' for one key after another, or 'W+L' for both at once."
        )
    repeats = [count or 1 for count in counts]
    if not any(chords):
        return Condition()
    check_length(sum(repeats))
    pressed = np.repeat([_pressed(chord) for chord in chords], repeats, axis=0)
    uv = np.where(pressed[..., None], _KEY_PLACES, np.nan)
    return Condition((Keys(CAMERA.name, uv, held=counts[-1] is None),))


def spell_keys(track: Track) -> str:
    """The text that `camera` reads back as these keys."""
    chords = ["+".join(itertools.compress(CAMERA.identities, row)) or "-" for row in track.present]
    timed = itertools.groupby(chords[: len(chords) - track.held])
    segments = [f"{chord}:{len(list(run))}" for chord, run in timed]
    return ",".join(segments + chords[-1:] * track.held)


def _segment(text: str, keys: str) -> tuple[str, int | None]:
    match = re.fullmatch(
        r"(-|[A-Z](?:\+?[A-Z])*)(?::0*([1-9][0-9]*))?", "".join(text.upper().split())
    )
    if not match and keys.strip():
        raise ValueError(
            f"Cannot read {text!r} in the keys {keys!r}. Write keys and for how many intervals, "
            "as in 'W' or 'W:40,W+L:20,-:10'."
        )
    chord, count = match.groups() if match else ("-", None)
    return chord.replace("+", "").strip("-"), int(count) if count else None


def _pressed(chord: Iterable[str]) -> list[bool]:
    letters = list(chord)
    pressed = [key in letters for key in CAMERA.identities]
    if sum(pressed) != len(letters):
        raise ValueError(
            f"{'+'.join(map(str, letters))} has an unknown or repeated camera key. The keys are "
            "W/S (forward, back), A/D (left, right), I/K (look up, down) and J/L (turn)."
        )
    return pressed


def pose(
    family_name: str,
    uv: ArrayLike,
    visible: ArrayLike | None = None,
    *,
    pixels: bool = False,
    fps: float | None = None,
) -> Condition:
    """Tracked points of any family: `uv` is (frames, points, 2), from the image's top left corner.

    `visible` is (frames, points): booleans, or confidences that count from 0.5 up. Points that are
    not finite or lie outside the image are dropped. Give `fps` if it differs from the video's.
    """
    points = _masked(family_name, uv, visible)
    if points.ndim != 3 or points.shape[-1] != 2 or not points.size:
        raise ValueError(
            f"A {family_name} pose has the shape (frames, points, 2), not {points.shape}."
        )
    check_length(len(points))
    if fps is not None and not 0 < fps < np.inf:
        raise ValueError(f"A pose's fps must be a positive number, not {fps}.")
    shown = np.isfinite(points).all(axis=-1)
    if pixels:
        _refuse_fractions(family_name, points[shown])
    else:
        _refuse_pixels(family_name, points[shown])
        shown = inside(points)
    if not shown.any():
        raise ValueError(
            f"The {family_name} pose has no visible point inside the image. Coordinates are "
            "fractions from 0 to 1; check them and the visibility mask."
        )
    points = np.where(shown[..., None], points, np.nan)
    return Condition((Pose(family_name, points, in_pixels=pixels, fps=fps),))


def hand_pose(
    uv: ArrayLike,
    visible: ArrayLike | None = None,
    *,
    side: Literal["left", "right"] | None = None,
    pixels: bool = False,
    fps: float | None = None,
) -> Condition:
    """Two hands as 12 points a frame: the left wrist and five fingertips, then the right's.

    MediaPipe's 21 landmarks a hand work too, with or without depth: 42 points or (2, 21) for the
    left and the right hand, or 21 with `side`. One hand's 6 points also take `side`.
    """
    points = _masked(HAND.name, uv, visible)
    if points.ndim == 4 and points.shape[1] == 2:
        points = np.concatenate([points[:, 0], points[:, 1]], axis=1)
    if points.ndim == 3 and points.shape[1] in (_MEDIAPIPE_POINTS, 2 * _MEDIAPIPE_POINTS):
        hands = np.split(points[..., :2], points.shape[1] // _MEDIAPIPE_POINTS, axis=1)
        points = np.concatenate([hand[:, _MEDIAPIPE_WRIST_AND_TIPS] for hand in hands], axis=1)
    if points.shape[1:] == (len(_MEDIAPIPE_WRIST_AND_TIPS), 2):
        if side not in ("left", "right"):
            raise ValueError("The pose shows one hand. Say which: side 'left' or 'right'.")
        hands = [points, np.full_like(points, np.nan)]
        points = np.concatenate(hands if side == "left" else hands[::-1], axis=1)
    _check_points(HAND.name, points, len(HAND.identities))
    return pose(HAND.name, points, pixels=pixels, fps=fps)


def robot_pose(
    uv: ArrayLike,
    visible: ArrayLike | None = None,
    *,
    pixels: bool = False,
    fps: float | None = None,
) -> Condition:
    """A Franka Panda arm as 12 points a frame, from its base to its two fingers."""
    points = _masked(ROBOT.name, uv, visible)
    _check_points(ROBOT.name, points, len(ROBOT.identities))
    return pose(ROBOT.name, points, pixels=pixels, fps=fps)


def _numbers(values: ArrayLike, what: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be numbers in a regular array: {error}.") from error


def _masked(family_name: str, uv: ArrayLike, visible: ArrayLike | None) -> np.ndarray:
    points = _numbers(uv, f"A {family_name} pose")
    if visible is not None:
        confidence = _numbers(visible, "A visibility mask")
        if confidence.shape != points.shape[:-1]:
            raise ValueError(
                f"The {family_name} pose has the shape {points.shape}, so its visibility mask "
                f"needs {points.shape[:-1]}, not {confidence.shape}."
            )
        points[~(confidence >= _LEAST_CONFIDENCE)] = np.nan
    return points


def _check_points(family_name: str, points: np.ndarray, count: int) -> None:
    if points.shape[1:] != (count, 2):
        raise ValueError(
            f"A {family_name} pose has the shape (frames, {count}, 2), not {points.shape}."
        )


def _refuse_pixels(family_name: str, points: np.ndarray) -> None:
    """Pixels read as fractions would be dropped as outside the image, all but a stray few."""
    detected = points[points.any(axis=-1)]  # Trackers write (0, 0) for a point they missed.
    if len(detected) and inside(detected).mean() < 0.02 and np.median(detected) > 2:
        raise ValueError(
            f"The {family_name} pose looks like pixels (it reaches {detected.max():g}), but "
            f"coordinates are fractions of the image from 0 to 1. {_PIXELS_HINT}"
        )


def _refuse_fractions(family_name: str, points: np.ndarray) -> None:
    """Fractions read as pixels would all fall on the image's first pixel."""
    detected = points[points.any(axis=-1)]
    if len(detected) and inside(detected).mean() > 0.5:
        raise ValueError(
            f"The {family_name} action is said to be in pixels, but its points lie from 0 to 1, "
            "as fractions do. Leave out pixels=True or --pixels, or give a calibration in pixels."
        )
