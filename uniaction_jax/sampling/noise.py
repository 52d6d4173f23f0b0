"""The noise that the official code draws for a seed, without PyTorch."""

import math

import numpy as np
from jaxtyping import Float


def official_noise(
    seed: int, latent_shape: tuple[int, int, int], channels: int
) -> Float[np.ndarray, "f h w c"]:
    """PyTorch's CPU normal stream: Box-Muller on blocks of 16 Mersenne Twister words."""
    count = channels * math.prod(latent_shape)
    blocks = (math.ceil(count / 16), 2, 8)
    words = np.random.RandomState(seed % 2**32).randint(2**32, size=blocks, dtype=np.uint32)
    uniform = (words % 2**24).astype(np.float32) / 2**24
    radius, angle = np.sqrt(-2 * np.log(1 - uniform[:, 0])), 2 * np.pi * uniform[:, 1]
    normal = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return np.moveaxis(normal.ravel()[:count].reshape(channels, *latent_shape), 0, -1)
