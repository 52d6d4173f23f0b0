"""A world that moves one clip at a time, for a policy or a person in the loop."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Self

from uniaction_jax.actions import Condition
from uniaction_jax.media.images import Frames, Picture
from uniaction_jax.settings import Settings

if TYPE_CHECKING:
    from uniaction_jax.pipeline.pipeline import UniActionPipeline


@dataclasses.dataclass
class Rollout:
    """Made by `pipe.rollout`. It holds just the latest frame, so memory is flat."""

    pipeline: "UniActionPipeline"
    image: Picture
    prompt: str
    settings: Settings
    steps_taken: int = 0

    def step(self, condition: Condition | None = None, *, prompt: str | None = None) -> Frames:
        """The next clip. Its action is timed from, and placed on, `self.image`.

        The first step's frames begin with the image; later steps leave out the frame that the
        last one ended on. A new `prompt` holds from here on.
        """
        prompt = self.prompt if prompt is None else prompt
        settings = dataclasses.replace(self.settings, seed=self.settings.seed + self.steps_taken)
        frames = self.pipeline.generate(self.image, prompt, condition, **vars(settings))
        new_frames = frames[1:] if self.steps_taken else frames
        self.image, self.prompt = frames[-1].copy(), prompt
        self.steps_taken += 1
        return new_frames

    def fork(self) -> Self:
        """An independent rollout from here. Both draw the same noise, so only actions differ."""
        return copy.copy(self)
