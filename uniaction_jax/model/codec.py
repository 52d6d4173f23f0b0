"""What the rest of the package asks of the network between pixels and latents.

Axes: b batch, f frames, h rows, w columns, c latent channels. Capitals count latents.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from jaxtyping import ArrayLike, Float, UInt8


class CodecConfig(Protocol):
    @property
    def stride(self) -> tuple[int, int, int]:
        """Frames, rows and columns to a latent. Frame 0 has a latent frame to itself."""

    @property
    def channels(self) -> int: ...


class Codec(Protocol):
    """A causal video autoencoder. Call it under the `jax.set_mesh` of its weights.

    Every host passes the same arrays and gets the whole result. Latents are normalised float32.
    """

    @property
    def config(self) -> CodecConfig: ...

    def encode(self, video: UInt8[np.ndarray, "b f h w 3"]) -> Float[np.ndarray, "b F H W c"]: ...

    def encode_first_frame(
        self, image: UInt8[np.ndarray, "b h w 3"], num_frames: int
    ) -> Float[np.ndarray, "b F H W c"]:
        """The latents of the image followed by exact mid-grey, `num_frames` in all."""

    def decode(
        self, latents: Float[ArrayLike, "b F H W c"]
    ) -> Iterator[UInt8[np.ndarray, "b f h w 3"]]:
        """The video, a few frames at a time."""
