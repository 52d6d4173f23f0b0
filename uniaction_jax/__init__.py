"""UniAction, an action-conditioned video world model on Wan2.2, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uniaction_jax.actions import conditions
    from uniaction_jax.pipeline import UniActionPipeline

__all__ = ["UniActionPipeline", "conditions"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `uniaction --help` and the bare model start quickly."""
    if name == "conditions":
        return importlib.import_module("uniaction_jax.actions.conditions")
    if name == "UniActionPipeline":
        return importlib.import_module("uniaction_jax.pipeline").UniActionPipeline
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
