"""Pallas Mosaic GPU kernels for Hopper (H100, H200)."""

from kernels_pallas.hopper.gradients import backward
from kernels_pallas.hopper.outputs import forward

__all__ = ["backward", "forward"]
