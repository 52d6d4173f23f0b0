"""How close a video is to a reference, after the first frame, which both were given."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float

from uniaction_jax.media.images import Frames, Picture

type Lpips = Callable[[Frames, Frames], Float[np.ndarray, "frames"]]

_SSIM_WINDOW = 11


def check_comparable(video: Frames, reference: Frames) -> None:
    if video.shape != reference.shape:
        raise ValueError(
            f"The video's (frames, height, width) are {video.shape[:3]} and its reference's are "
            f"{reference.shape[:3]}. They must match."
        )
    if len(video) < 2 or min(video.shape[1:3]) < _SSIM_WINDOW:
        raise ValueError(f"Similarity needs at least 2 frames and {_SSIM_WINDOW} pixels a side.")


def psnr(video: Frames, reference: Frames) -> float | None:
    """In decibels, from the whole clip's mean squared error. None if there is no error."""
    check_comparable(video, reference)
    pairs = zip(video[1:], reference[1:], strict=True)
    error = sum(cv2.norm(one, other, cv2.NORM_L2SQR) for one, other in pairs) / video[1:].size
    return float(10 * np.log10(255**2 / error)) if error else None


def ssim(video: Frames, reference: Frames) -> float:
    """Wang et al.'s index with its Gaussian window, averaged over channels and frames."""
    check_comparable(video, reference)
    return float(np.mean([_ssim(*pair) for pair in zip(video[1:], reference[1:], strict=True)]))


def _ssim(one: Picture, other: Picture) -> float:
    def local_mean(values: np.ndarray) -> np.ndarray:
        edge = _SSIM_WINDOW // 2
        return cv2.GaussianBlur(values, (_SSIM_WINDOW,) * 2, 1.5)[edge:-edge, edge:-edge]

    x, y = one / np.float32(255), other / np.float32(255)
    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    return float(np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)))


def similarity_score(
    video: Frames, reference: Frames, lpips: Lpips | None = None
) -> dict[str, Any]:
    """The official fields, with PSNR and SSIM. `lpips` comes from `lpips.load_lpips`."""
    check_comparable(video, reference)
    return {
        "lpips": float(lpips(video[1:], reference[1:]).mean()) if lpips else None,
        "psnr": psnr(video, reference),
        "ssim": ssim(video, reference),
        "first_frame": 1,
        "last_frame": len(video) - 1,
        "frames": len(video) - 1,
        "lpips_network": "alex",
        "lpips_version": "0.1",
        "lpips_precision": "float32",
        "lpips_tf32": False,
        "estimator": "jax-lpips, psnr, ssim" if lpips else "psnr, ssim",
    }
