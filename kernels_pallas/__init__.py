"""Flash attention over many plain keys and a few keys that each carry a bias."""

from kernels_pallas.flash import BACKENDS, RESIDUALS, attention
from kernels_pallas.selection import SelfTest, choose_backend, self_test
from kernels_pallas.threads import reserve_threads

__all__ = [
    "BACKENDS",
    "RESIDUALS",
    "SelfTest",
    "attention",
    "choose_backend",
    "reserve_threads",
    "self_test",
]
