"""Image + prompt + action -> frames."""

from uniaction_jax.pipeline.pipeline import UniActionPipeline
from uniaction_jax.pipeline.request import Request
from uniaction_jax.pipeline.rollout import Rollout

__all__ = ["Request", "Rollout", "UniActionPipeline"]
