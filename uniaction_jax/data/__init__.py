"""Training data: readers for each family, the latent cache, and the loader."""

from uniaction_jax.data.build import build_cache, open_cache
from uniaction_jax.data.cache import Cache, Sample
from uniaction_jax.data.loader import Batch, batches

__all__ = ["Batch", "Cache", "Sample", "batches", "build_cache", "open_cache"]
