"""From files to shards, with no host or device ever holding a whole model.

Each host reads the rows of its own devices. Threads read and transfer ahead, while the devices
merge, cast and stack what has arrived.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from uniaction_jax.convert.lora import Change, Lora, changes_to, merged
from uniaction_jax.convert.tensors import Tensor, Tensors, read_ahead
from uniaction_jax.progress import track

READERS = 8
LAYERWISE_BYTES = 2**26  # larger stacks travel a layer at a time; the rest need no compilation


class _Piece(NamedTuple):
    """A parameter, or one layer of it, with what LoRAs add to it."""

    name: str
    layer: int | None
    tensor: Tensor
    changes: list[Change]


def named_leaves(module: Any) -> dict[str, Any]:
    """A module's arrays by their dotted paths, in the order of its tree."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(module)
    }


def is_large_stack(array: Tensor | Array) -> bool:
    return len(array.shape) == 3 and array.nbytes > LAYERWISE_BYTES


def fill[M](module: M, tensors: Tensors, mesh: Mesh, merge: Sequence[Lora]) -> M:
    """The abstract `module`, with each parameter read into its shards and cast to its dtype."""
    targets = named_leaves(module)
    pieces = [piece for name in targets for piece in _pieces(name, tensors[name], merge)]
    jobs = (functools.partial(_send, piece, targets[piece.name], mesh) for piece in pieces)
    arrivals = zip(pieces, read_ahead(jobs, READERS), strict=True)
    arrays: dict[str, Array] = {}
    with jax.set_mesh(mesh):
        for (name, layer, *_), (weight, changes) in track(arrivals, "Loading weights", len(pieces)):
            target = targets[name]
            if layer is None:
                arrays[name] = _merge(weight, changes, target.dtype) if changes else weight
                continue
            if layer == 0:
                arrays[name] = jnp.zeros(target.shape, target.dtype, device=target.sharding)
            # Waiting keeps layers from piling up on a device that is slower than the disk.
            arrays[name] = _set_layer(arrays[name], layer, weight, changes).block_until_ready()
    return jax.tree.unflatten(jax.tree.structure(module), [arrays[name] for name in targets])


def _pieces(name: str, tensor: Tensor, merge: Sequence[Lora]) -> Iterator[_Piece]:
    changes = changes_to(name, merge)
    if is_large_stack(tensor) or changes.keys() - {None}:
        for layer in range(tensor.shape[0]):
            yield _Piece(name, layer, tensor[layer], changes.get(layer, []))
    else:
        yield _Piece(name, None, tensor, changes.get(None, []))


def _send(piece: _Piece, target: Any, mesh: Mesh) -> tuple[Array, list[Change]]:
    """Put a piece on the devices, with the rows of its changes beside its own."""
    _, layer, tensor, changes = piece
    axes = tuple(target.sharding.spec)[layer is not None :]
    if layer is None and not changes:
        tensor = tensor.astype(target.dtype)

    def place(tensor: Tensor, *axes: Any) -> Array:
        rows = functools.cache(tensor.read)  # devices with the same rows share one read

        def shard(index: Any) -> np.ndarray:
            return rows(index[0])[:, *index[1:]] if index else rows()

        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(tensor.shape, sharding, shard)

    def beside(change: Change) -> Change:
        scale, up, down = change
        if down is None:
            return Change(scale, place(up, *axes))
        return Change(scale, place(up, axes[0]), place(down, None, *axes[1:]))

    return place(tensor, *axes), [beside(change) for change in changes]


@functools.partial(jax.jit, static_argnames="dtype")
def _merge(weight: Array, changes: list[Change], dtype: np.dtype) -> Array:
    with jax.default_matmul_precision("highest"):
        return merged(weight, changes).astype(dtype)


@functools.partial(jax.jit, donate_argnames="stack")
def _set_layer(stack: Array, layer: int, weight: Array, changes: list[Change]) -> Array:
    return jax.lax.dynamic_update_index_in_dim(
        stack, _merge(weight, changes, stack.dtype), layer, axis=0
    )
