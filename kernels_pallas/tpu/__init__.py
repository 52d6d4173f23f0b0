"""Pallas Mosaic kernels for TPUs."""

from kernels_pallas.tpu.gradients import backward
from kernels_pallas.tpu.outputs import forward

__all__ = ["backward", "forward"]
