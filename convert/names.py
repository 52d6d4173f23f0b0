"""Two-way name tables.

A table says, for each parameter of a model, which tensors of a file make it up: one for each
layer of a stack, say. `gather` reads that one way and `scatter` the other.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping

from uniaction_jax.convert.tensors import Shape, Tensors, join

type Shapes = Mapping[str, Shape]
type Table = Mapping[str, Shapes]  # parameter -> the names and shapes of its pieces, in order

LAYER = "{}"


@dataclasses.dataclass(frozen=True)
class Naming:
    """Rules that build a table from a model's parameters.

    `renames` are regular expressions applied in turn. A name left holding `LAYER` is one tensor a
    layer. `reshapes` gives a tensor's shape in the file, by a pattern of its parameter's name.
    """

    renames: tuple[tuple[str, str], ...] = ()
    reshapes: tuple[tuple[str, Callable[[Shape], Shape]], ...] = ()

    def then(self, *renames: tuple[str, str]) -> "Naming":
        return Naming((*self.renames, *renames), self.reshapes)

    def name(self, parameter: str) -> str:
        for pattern, replacement in self.renames:
            parameter = re.sub(pattern, replacement, parameter)
        return parameter

    def table(self, parameters: Shapes) -> dict[str, Shapes]:
        return {name: self._pieces(name, shape) for name, shape in parameters.items()}

    def shape(self, tensors: Tensors, parameter: str, rank: int, source: object) -> Shape:
        """A parameter's shape in the file, at its first layer: for files that have no config."""
        name = self.name(parameter).format(0)
        if name not in tensors or len(tensors[name].shape) != rank:
            raise ValueError(f"{source} is not the model expected: it has no {rank}-D {name}.")
        return tensors[name].shape

    def layers(self, tensors: Tensors, parameter: str) -> int:
        """How many layers of a stacked parameter the file holds, counting any gap."""
        pattern = re.escape(self.name(parameter)).replace(re.escape(LAYER), r"(\d{1,4})")
        found = (re.fullmatch(pattern, name) for name in tensors)
        return 1 + max((int(match[1]) for match in found if match), default=0)

    def _pieces(self, parameter: str, shape: Shape) -> Shapes:
        name = self.name(parameter)
        names = [name]
        if LAYER in name:
            names, shape = [name.format(layer) for layer in range(shape[0])], shape[1:]
        for pattern, reshape in self.reshapes:
            if re.search(pattern, parameter):
                shape = reshape(shape)
        return dict.fromkeys(names, shape)


def gather(table: Table, parameters: Shapes, stored: Tensors, source: object) -> Tensors:
    """The parameters from a file's tensors, each of which must be used exactly once."""
    expected = {name: shape for pieces in table.values() for name, shape in pieces.items()}
    misshapen = [
        f"{name} {stored[name].shape} instead of {shape}"
        for name, shape in expected.items()
        if name in stored and stored[name].shape != shape
    ]
    faults = {
        "Missing tensors": [name for name in expected if name not in stored],
        "Unexpected tensors": [name for name in stored if name not in expected],
        "Wrong shapes": misshapen,
    }
    if any(faults.values()):
        listed = " ".join(f"{fault}: {some(names)}." for fault, names in faults.items() if names)
        raise ValueError(
            f"{source} does not fit the model. {listed} Check that its files belong together."
        )
    return {
        parameter: join([stored[name] for name in table[parameter]], shape)
        for parameter, shape in parameters.items()
    }


def scatter(table: Table, parameters: Tensors) -> Tensors:
    """A file's tensors from the parameters."""
    stored = {}
    for parameter, pieces in table.items():
        offset = 0
        for name, shape in pieces.items():
            stored[name] = parameters[parameter].view(offset, shape)
            offset += math.prod(shape)
    return stored


def some(names: Collection[str], limit: int = 5) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(list(names)[:limit]) + more
