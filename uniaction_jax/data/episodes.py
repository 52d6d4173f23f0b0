"""One row of a table as an episode: the frames that training sees, and the action on them."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from uniaction_jax.actions import Condition
from uniaction_jax.actions.tracks import Forces, Keys, Track
from uniaction_jax.data.sources import Stream
from uniaction_jax.data.videos import VideoInfo
from uniaction_jax.media import cover_and_crop
from uniaction_jax.model.config import Clip
from uniaction_jax.tables import Row

type FrameNumbers = Int[np.ndarray, "frames"]
type Box = tuple[int, int, int, int]  # left, top, right, bottom

# 15.98 fps passes for 16, without a frame being repeated.
RATE_TOLERANCE = 1.005


class Episode(NamedTuple):
    """`condition` counts time in `frames`, and space in fractions of the clip's picture."""

    frames: FrameNumbers
    condition: Condition
    box: Box | None = None  # to stretch to the clip's size, instead of covering and cropping

    def window(self, start: int, num_frames: int) -> "Episode":
        frames = self.frames[start : start + num_frames]
        return Episode(frames, self.condition.window(start, num_frames), self.box)

    def picture(self, frame: UInt8[np.ndarray, "H W 3"], clip: Clip) -> UInt8[np.ndarray, "h w 3"]:
        if self.box is None:
            return cover_and_crop(frame, (clip.height, clip.width))
        window = Image.fromarray(frame).crop(self.box)
        return np.asarray(window.resize((clip.width, clip.height), Image.Resampling.BILINEAR))


@dataclasses.dataclass(frozen=True)
class Recording:
    """What a reader is given: a row, its video, and the clips to make of it."""

    stream: Stream
    row: Row
    video: VideoInfo
    clip: Clip
    fps: float

    def timeline(self, official: FrameNumbers | None = None) -> FrameNumbers:
        """The `official` choice of frames, or all at a steady rate if the stream has windows."""
        stream, (count, rate, _), needed = self.stream, self.video, self.clip.num_frames
        if count < needed:
            raise ValueError(f"The video has {count} frames, and a clip needs {needed}.")
        if official is not None and not (stream.fps or stream.stride):
            return official
        if count == needed and not stream.fps:
            return np.arange(count)
        fps = stream.fps or self.fps
        if fps > rate * RATE_TOLERANCE:
            raise ValueError(
                f"The video has {rate:g} frames a second, too few for windows at {fps:g}. "
                f"State an fps of {rate:g} or less."
            )
        # The last frame stays on screen until `count`, so five seconds give 81 frames at 16 fps.
        ticks = np.arange(0, count + 1e-6, max(rate / fps, 1))
        frames = np.unique(ticks.round().clip(max=count - 1).astype(int))
        if len(frames) < needed:
            raise ValueError(
                f"The video lasts {count / rate:.2f} s, and {needed} frames at {fps:g} fps need "
                f"{(needed - 1) / fps:.2f} s. Use shorter clips or a higher fps."
            )
        return frames

    def spread_frames(self) -> FrameNumbers:
        """Evenly from the first frame to the last. The brackets decide ties as officially."""
        count, needed = self.video.num_frames, self.clip.num_frames
        return (np.arange(needed) * ((count - 1) / (needed - 1))).round().astype(int)

    def last_frames(self) -> FrameNumbers:
        """The video's end, at the clip's rate. The brackets decide ties as officially."""
        count, rate, _ = self.video
        seconds = (count - 1) / rate - np.arange(self.clip.num_frames)[::-1] / self.fps
        return np.where(seconds < -1e-9, -1, (seconds * rate).round().astype(int))

    def episode(self, condition: Condition, frames: FrameNumbers) -> Episode:
        """`condition` is as a user would give it for the whole video."""
        count, rate, size = self.video
        if frames[0] < 0 or (np.diff(frames) < 1).any():
            raise ValueError(
                f"The video's {count} frames at {rate:g} fps are too few for a clip of "
                f"{self.clip.num_frames} at {self.fps:g} fps."
            )
        whole = condition.resolve(count, size, (self.clip.height, self.clip.width), rate)
        return Episode(frames, Condition(tuple(_retimed(t, frames) for t in whole.tracks)))


def _retimed(track: Track, frames: FrameNumbers) -> Track:
    """Points are sampled, keys are taken from mid-interval, and forces go to the nearest frame."""
    if isinstance(track, Keys):
        return track.with_uv(track.uv[(frames[:-1] + frames[1:] - 1) // 2])
    if not isinstance(track, Forces):
        return track.with_uv(track.uv[frames])
    pushed = np.flatnonzero(track.present[:, 0])
    nearest = np.searchsorted((frames[:-1] + frames[1:]) / 2, pushed)
    if len(set(nearest)) < len(nearest):
        raise ValueError("Two forces fall on one frame at the windows' rate. State a higher fps.")
    uv = np.full((len(frames), 2, 2), np.nan)
    uv[nearest] = track.uv[pushed]
    return track.with_uv(uv)
