"""Any image as the RGB pixels that a viewer shows, and its fit to a video's size."""

import os
import warnings
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from uniaction_jax.actions.geometry import Crop, Size

type Picture = UInt8[np.ndarray, "height width 3"]
type Frames = UInt8[np.ndarray, "frames height width 3"]
type ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 128_000_000


def check_pixels(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(
            f"A picture of {width}x{height} is empty or past the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Use another size."
        )


def read_image(source: ImageSource) -> Picture:
    """EXIF rotation is applied, and transparency is shown on white."""
    if isinstance(source, Image.Image):
        return _as_shown(source)
    if not isinstance(source, str | os.PathLike):
        return _as_shown(Image.fromarray(_as_bytes(np.asarray(source))))
    with Path(source).expanduser().open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                return _as_shown(Image.open(file))
        except Image.UnidentifiedImageError as error:
            raise ValueError(f"{source} is not a known image. Save it as PNG or JPEG.") from error
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"Cannot read the image {source}: {error}") from error


def _as_shown(image: Image.Image) -> Picture:
    check_pixels(image.height, image.width)
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip deep grey at 255, not scale it.
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(
            f"An image array is (height, width) or (height, width, 3 or 4), not {pixels.shape}."
        )
    check_pixels(*pixels.shape[:2])
    if pixels.dtype == np.uint8:
        return pixels
    white = 1 if pixels.dtype.kind in "fb" else 65_535 if pixels.dtype.name == "uint16" else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(
            f"An image of {pixels.dtype} has values from 0 to {white}, but this one's run from "
            f"{pixels.min()} to {pixels.max()}. Convert it to uint8."
        )
    return np.round(pixels * (255 / white)).astype(np.uint8)


def cover_and_crop(
    pixels: UInt8[np.ndarray, "*frames height width 3"], size: Size
) -> UInt8[np.ndarray, "*frames new_height new_width 3"]:
    """Scale to cover `size` and cut out the centre, as `Condition.resolve` does to points."""
    if pixels.shape[-3:-1] == tuple(size):
        return pixels
    if pixels.ndim > 3:
        return np.stack([cover_and_crop(frame, size) for frame in pixels])
    check_pixels(*size)
    height, width = pixels.shape[:2]
    left, top, right, bottom = Crop.covering((height, width), size).kept
    box = left * width, top * height, right * width, bottom * height
    resized = Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BILINEAR, box)
    return np.array(resized)
