"""The causal video VAEs of Wan2.1 (which the A14B model uses) and Wan2.2 (the 5B model)."""

from uniaction_jax.model.vae.codec import WanVae
from uniaction_jax.model.vae.config import VaeConfig

__all__ = ["VaeConfig", "WanVae"]
