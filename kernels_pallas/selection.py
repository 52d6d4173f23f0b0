"""Choosing a back end."""

from dataclasses import dataclass

from jax.typing import DTypeLike

from kernels_pallas.flash import BACKENDS


@dataclass(frozen=True)
class SelfTest:
    backend: str
    errors: dict[str, float]
    failure: str | None = None


def self_test(backend: str) -> SelfTest:
    raise NotImplementedError("No back end but the reference exists yet.")


def choose_backend(requested: str, dtype: DTypeLike) -> str:
    if requested not in ("auto", *BACKENDS):
        raise ValueError(f"Unknown attention back end {requested!r}: use one of {BACKENDS}.")
    return "xla"
