"""The settings that travel with a checkpoint."""

import dataclasses
from typing import Self

from uniaction_jax.actions import Family
from uniaction_jax.checkpoints import Backbone, Release
from uniaction_jax.model.config import Clip
from uniaction_jax.sampling import Guidance, Schedule


@dataclasses.dataclass(frozen=True)
class Defaults:
    clip: Clip
    fps: float
    schedule: Schedule
    guidance: Guidance
    families: tuple[Family, ...] = ()

    @classmethod
    def of(cls, backbone: Backbone, release: Release | None) -> Self:
        """A release's own, or with none, those that Wan's authors sample the backbone with."""
        stride = backbone.codec_config.stride
        if release is not None:
            info = release.info
            guidance = Guidance.default(info.adapter.distilled)
            clip = Clip(info.num_frames, info.height, info.width, stride)
            return cls(clip, info.fps, Schedule(), guidance, info.adapter.families)
        if backbone.dit_config.pins_first_frame:
            clip, steps, scale = Clip(121, 704, 1280, stride), 50, 5.0
        else:
            clip, steps, scale = Clip(81, 480, 832, stride), 40, 3.5
        return cls(clip, backbone.fps, Schedule(steps, "unipc"), Guidance(text=scale, action=scale))
