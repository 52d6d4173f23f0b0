"""One family's share of an action: where each identity is at each step, or NaN.

Forces, keys and poses are all such a grid. They differ only in how they are fitted to a clip.
"""

import abc
import dataclasses
import math
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float, Float32

from uniaction_jax.actions.geometry import Crop, inside

type Grid = Float32[np.ndarray, "steps identities 2"]

MAX_FRAMES = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Track(abc.ABC):
    family: str
    uv: Grid
    in_pixels: bool = False  # of the user's image, until resolved
    fps: float | None = None  # if not the video's, until resolved
    held: bool = False  # the last step repeats to the clip's end, until resolved

    first_time: ClassVar[float] = 0.0

    @property
    def present(self) -> Bool[np.ndarray, "steps identities"]:
        return ~np.isnan(self.uv[..., 0])

    @property
    def settled(self) -> bool:
        """Whether the grid means the same for any image, clip and frame rate."""
        return not (self.in_pixels or self.fps or self.held)

    def first_seen(self, values: np.ndarray | None = None) -> np.ndarray:
        """Each identity's entry of the grid, or of `values`, on the first step that has it."""
        entries = self.uv if values is None else values
        return entries[self.present.argmax(axis=0), np.arange(self.uv.shape[1])]

    def with_uv(self, uv: Grid) -> Self:
        return type(self)(self.family, uv.astype(np.float32))

    def steps(self, start: int, count: int) -> Grid:
        """Part of the grid, continued past its end."""
        index = np.arange(start, start + count)
        uv = self.uv[np.minimum(index, len(self.uv) - 1)]
        if not self.held:
            uv[index >= len(self.uv)] = np.nan
        return uv

    def fractions(self, crop: Crop) -> Grid:
        """The grid in fractions of the video."""
        return crop.move(self.uv / crop.source[::-1] if self.in_pixels else self.uv)

    def merge(self, other: "Track") -> Self:
        mine, theirs = ((type(t), t.in_pixels, t.fps, t.uv.shape[1]) for t in (self, other))
        if mine != theirs:
            raise ValueError(
                f"Two {self.family} actions can be added only if they have the same points, "
                "units and frame rate."
            )
        held = self.held or other.held
        count = max(len(track.uv) - track.held for track in (self, other)) + held
        first, second = self.steps(0, count), other.steps(0, count)
        self.check_overlap(other, ~np.isnan(first + second)[..., 0])
        uv = np.where(np.isnan(first), second, first)
        return dataclasses.replace(self, uv=uv, held=held)

    def frames_needed(self, fps: float) -> int:
        return len(self.uv)

    @abc.abstractmethod
    def check_overlap(self, other: "Track", both: Bool[np.ndarray, "steps identities"]) -> None:
        """Refuse to merge if the entries that both tracks fill would contradict each other."""

    @abc.abstractmethod
    def resolve(self, num_frames: int, crop: Crop, fps: float) -> Self: ...

    @abc.abstractmethod
    def window(self, start_frame: int, num_frames: int) -> Self: ...


class Forces(Track):
    """A tail and a head on each frame that has a force."""

    def check_overlap(self, other: Track, both: Bool[np.ndarray, "steps identities"]) -> None:
        if both.any():
            raise ValueError(
                f"Two forces act on frame {both.any(axis=1).argmax()}, and nothing would say "
                "which head belongs to which tail. Move one to another frame."
            )

    def resolve(self, num_frames: int, crop: Crop, fps: float) -> Self:
        last_frame = np.nonzero(self.present)[0].max()
        if last_frame >= num_frames:
            raise ValueError(
                f"A force acts on frame {last_frame}, but the video has frames 0 to "
                f"{num_frames - 1}. Use an earlier frame or a longer video."
            )
        uv = self.fractions(crop)
        for frame, end in np.argwhere(self.present & ~inside(uv)):
            x, y = self.uv[frame, end]
            raise ValueError(
                f"The force's {('start', 'end')[end]} ({x:g}, {y:g}) is outside the video: "
                f"{crop.describe()}. Move the force, or change the video's size."
            )
        return self.with_uv(self.with_uv(uv).steps(0, num_frames))

    def window(self, start_frame: int, num_frames: int) -> Self:
        uv = self.steps(start_frame, num_frames)
        uv[-1] = np.nan  # It could move nothing here; the next window starts with it.
        return dataclasses.replace(self, uv=uv)


class Keys(Track):
    """Keys pressed in the intervals between frames. They sit on the screen, not on the image."""

    first_time = 0.5

    def check_overlap(self, other: Track, both: Bool[np.ndarray, "steps identities"]) -> None:
        """A key pressed twice is pressed."""

    def frames_needed(self, fps: float) -> int:
        return len(self.uv) - self.held + 1

    def resolve(self, num_frames: int, crop: Crop, fps: float) -> Self:
        needed = self.frames_needed(fps)
        if needed > num_frames:
            raise ValueError(
                f"The keys last {needed - 1} intervals, but a video of {num_frames} frames has "
                f"{num_frames - 1}. Shorten them, or make the video {needed} frames or longer."
            )
        return self.window(0, num_frames)

    def window(self, start_frame: int, num_frames: int) -> Self:
        return self.with_uv(self.steps(start_frame, num_frames - 1))


class Pose(Track):
    """Points followed through every frame."""

    def check_overlap(self, other: Track, both: Bool[np.ndarray, "steps identities"]) -> None:
        if both.any() or len(self.uv) != len(other.uv):
            raise ValueError(
                f"Two {self.family} poses can be added only if they have the same length and "
                "show different points, such as a left hand and a right hand."
            )

    def frames_needed(self, fps: float) -> int:
        return round((len(self.uv) - 1) * fps / (self.fps or fps)) + 1

    def resolve(self, num_frames: int, crop: Crop, fps: float) -> Self:
        stride = (self.fps or fps) / fps
        # Five seconds at 30 fps may be saved as 150 frames or as 151.
        slack = 0 if stride == 1 else math.ceil(1 / stride)
        if abs(self.frames_needed(fps) - num_frames) > slack:
            length = f"{len(self.uv)} frames"
            if stride != 1:
                length += f" at {self.fps:g} fps ({self.frames_needed(fps)} at {fps:g} fps)"
            raise ValueError(
                f"The {self.family} pose has {length}, but the video has {num_frames}. Give one "
                "pose for each frame, state the pose's own fps, or change the video's length."
            )
        uv = _interpolate(self.fractions(crop), np.arange(num_frames) * stride)
        uv[~inside(uv)] = np.nan
        if np.isnan(uv).all():
            raise ValueError(f"No point of the {self.family} pose is left: {crop.describe()}.")
        return self.with_uv(uv)

    def window(self, start_frame: int, num_frames: int) -> Self:
        if self.fps:
            raise ValueError("Resolve a pose that has its own fps before cutting it into windows.")
        resting = dataclasses.replace(self, held=True)
        return dataclasses.replace(self, uv=resting.steps(start_frame, num_frames))


def _interpolate(uv: Grid, times: Float[np.ndarray, "frames"]) -> Grid:
    """Linear in time. A point between two steps shows only if it does on both."""
    times = np.minimum(times.round(6), len(uv) - 1)
    before, after = uv[np.floor(times).astype(int)], uv[np.ceil(times).astype(int)]
    return (before + (times % 1)[:, None, None] * (after - before)).astype(np.float32)


def check_length(frames: int) -> None:
    if not 0 < frames <= MAX_FRAMES:
        raise ValueError(f"An action lasts from 1 to {MAX_FRAMES:,} frames, not {frames:,}.")
