"""The flags that describe an action, shared by every command that takes one."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from uniaction_jax.actions import Condition

_REPEATABLE = Parameter(allow_leading_hyphen=True, show_default=False)


@Parameter(name="*", group="Action")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ActionFlags:
    """
    Parameters
    ----------
    condition
        An action file (.npz, .json or .csv). Repeat any of these flags to act with several.
    force
        X,Y,X,Y[@FRAME]: a push from one point towards another, in fractions of the image.
    camera
        Keys, as in `W` or `W:40,W+L:40`. W/S/A/D move, I/K look up and down, J/L turn.
    pixels
        Coordinates are pixels of the image, not fractions.
    """

    condition: Annotated[tuple[Path, ...], _REPEATABLE] = ()
    force: Annotated[tuple[str, ...], _REPEATABLE] = ()
    camera: Annotated[tuple[str, ...], _REPEATABLE] = ()
    pixels: bool = False

    def build(self) -> "Condition | None":
        """All the actions given, acting together; None if there are none."""
        from uniaction_jax.actions import Condition, conditions

        parts = [
            *(conditions.load_condition(path, pixels=self.pixels) for path in self.condition),
            *(parse_force(text, self.pixels) for text in self.force),
            *(conditions.camera(keys) for keys in self.camera),
        ]
        return sum(parts, Condition()) or None


def parse_force(text: str, pixels: bool = False) -> "Condition":
    from uniaction_jax.actions import conditions

    points, _, frame = text.partition("@")
    try:
        x0, y0, x1, y1 = map(float, points.split(","))
        start = int(frame or 0)
    except ValueError as error:
        raise ValueError(
            f"Cannot read the force {text!r}. Write X,Y,X,Y or X,Y,X,Y@FRAME, "
            "as in 0.4,0.6,0.55,0.6@8."
        ) from error
    return conditions.force((x0, y0), (x1, y1), start, pixels=pixels)
