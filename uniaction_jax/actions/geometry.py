"""Cover and crop: the one geometry that both pixels and points follow."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

type Size = tuple[int, int]  # (height, width)


class Crop(NamedTuple):
    """An image of size `source` is scaled to `scaled`, then `size` is cut out at `corner`."""

    source: Size
    scaled: Size
    corner: tuple[int, int]
    size: Size

    @classmethod
    def covering(cls, source: Size, size: Size) -> Self:
        scale = max(size[0] / source[0], size[1] / source[1])
        height, width = round(scale * source[0]), round(scale * source[1])
        corner = round((height - size[0]) / 2), round((width - size[1]) / 2)
        return cls(source, (height, width), corner, size)

    def move(self, uv: Float[np.ndarray, "*points 2"]) -> Float[np.ndarray, "*points 2"]:
        """Fractions of the source as fractions of the cut."""
        zoom, shift = np.divide(self.scaled, self.size), np.divide(self.corner, self.size)
        return (uv * zoom[::-1] - shift[::-1]).astype(np.float32)

    @property
    def kept(self) -> tuple[float, float, float, float]:
        """The cut's left, top, right and bottom, as fractions of the source."""
        top, left = np.divide(self.corner, self.scaled)
        bottom, right = np.add(self.corner, self.size) / self.scaled
        return left, top, right, bottom

    def describe(self) -> str:
        left, top, right, bottom = self.kept
        return (
            f"the {self.source[1]}x{self.source[0]} image is cropped to the "
            f"{self.size[1]}x{self.size[0]} video, which keeps x from {left:.3f} to {right:.3f} "
            f"and y from {top:.3f} to {bottom:.3f}"
        )


def inside(uv: Float[np.ndarray, "*points 2"]) -> np.ndarray:
    """Which points lie in the picture, borders included. NaN does not."""
    return ((uv >= 0) & (uv <= 1)).all(axis=-1)
