"""The device that the program being traced is meant for."""

import jax
from jax.sharding import AbstractDevice

HOPPER_NAMES = ("H100", "H200", "H800", "H20")


def target() -> AbstractDevice:
    """The ambient mesh's device, which may be abstract or compile-only, or else the default one."""
    ambient = jax.sharding.get_abstract_mesh().abstract_device
    return ambient or jax.sharding.Mesh(jax.local_devices()[:1], "x").abstract_mesh.abstract_device


def is_cpu() -> bool:
    return target().platform == "cpu"


def is_hopper() -> bool:
    """Whether the target runs sm_90a code. An abstract device has a name, but no capability."""
    return any(name in target().device_kind for name in HOPPER_NAMES)


def is_attached_accelerator() -> bool:
    """Whether the target is an accelerator that this process can run programs on."""
    return not is_cpu() and target().device_kind == jax.local_devices()[0].device_kind
