"""Causal convolutions for CPUs, where XLA's 3D convolution has half the rate of its 2D one.

Axes: b batch, f frames, h rows, w columns, i inputs, o outputs, t time taps, p points.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from uniaction_jax.model.vae.window import Frames, Window

type Kernel = Float[Array, "o i t rows columns"]
type Margins = tuple[tuple[int, int], tuple[int, int]]  # zeros around the rows and the columns

# Narrower layers spend more on Winograd's transforms, and on compiling them, than they save.
WINOGRAD_WIDTH = 64
# Where its polynomials are evaluated, as fractions. These keep rounding near float32's own.
POINTS = np.array([(0, 1), (1, 0), (1, 1), (-1, 1), (1, 2), (-2, 1)], np.float64)


def convolve(x: Frames, weight: Kernel, window: Window, stride: int, margins: Margins) -> Frames:
    """In float32."""

    def in_space(frames: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            frames, kernel, (stride, stride), margins, dimension_numbers=layout
        )

    x, weight = x.astype(jnp.float32), weight.astype(jnp.float32)
    frames, taps = x.shape[1], weight.shape[2]
    if min(frames, taps) > 1 and min(weight.shape[:2]) >= WINOGRAD_WIDTH:
        from_frames, from_taps, to_frames = _winograd(frames, taps)
        inputs = jnp.einsum("pf,bfhwi->pbhwi", from_frames, window.with_past(x, taps - 1))
        kernels = jnp.einsum(
            "pt,thwio->phwio", from_taps, rearrange(weight, "o i t h w -> t h w i o")
        )
        products = jnp.stack([in_space(*pair) for pair in zip(inputs, kernels, strict=True)])
        return jnp.einsum("fp,pbhwo->bfhwo", to_frames, products)
    # One product gives what each frame adds to itself and to the frames after it.
    kernel = rearrange(weight, "o i t h w -> h w i (t o)")
    y = in_space(rearrange(x, "b f h w i -> (b f) h w i"), kernel)
    y = rearrange(y, "(b f) h w o -> b f h w o", f=frames)
    parts = jnp.split(window.with_past(y, taps - 1) if taps > 1 else y, taps, axis=-1)
    return functools.reduce(jnp.add, (part[:, t : t + frames] for t, part in enumerate(parts)))


def _winograd(frames: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrices with which 4 frames take 6 convolutions in space, not 12."""
    above, below = POINTS[: frames + taps - 1].T

    def evaluate(terms: int) -> np.ndarray:
        return np.vander(above, terms, increasing=True) * np.vander(below, terms)

    return np.linalg.inv(evaluate(len(above))).T, evaluate(taps), evaluate(frames).T
