"""From a scene to its frames."""

import cv2
import numpy as np
from jaxtyping import Float

from uniaction_jax.media.images import Frames
from uniaction_jax.toy.scenes import POSED, SIDE, SIZE, Scene

DISC_COLOURS = ((245, 75, 70), (60, 215, 110), (70, 125, 255))
LINK_COLOURS = {POSED["hand"]: (245, 210, 175), POSED["robot"]: (175, 185, 200)}
PALETTE = (*LINK_COLOURS.values(), *DISC_COLOURS)  # in the order they are painted

_FLOOR = np.linspace((24, 28, 40), (54, 61, 78), 256).round().astype(np.uint8)
_FLOOR_DEPTH, _TILE, _LINK_WIDTH = 2, 0.3, 0.115
_CANVAS = 2 * SIDE  # drawn larger and then reduced, for smooth edges
_FRACTION_BITS = 4  # OpenCV's coordinates are fixed-point


def render(scene: Scene) -> Frames:
    frames = []
    for floor, centres, radii in zip(floors(scene), scene.centres, scene.seen_radii, strict=True):
        canvas = cv2.resize(floor, (_CANVAS, _CANVAS))
        places = _fixed(centres - 0.5 / _CANVAS)
        style = (cv2.LINE_AA, _FRACTION_BITS)
        for one, other in scene.cast.links:
            colour, width = LINK_COLOURS[scene.cast], round(_LINK_WIDTH * _CANVAS)
            cv2.line(canvas, places[one], places[other], colour, width, *style)
        for place, radius, colour in zip(places, _fixed(radii), DISC_COLOURS, strict=True):
            cv2.circle(canvas, place, radius, colour, cv2.FILLED, *style)
        frames.append(cv2.resize(canvas, SIZE, interpolation=cv2.INTER_AREA))
    return np.stack(frames)


def floors(scene: Scene, side: int = SIDE) -> Frames:
    """Tiles with soft edges, and nothing on them."""
    zoom, shift = scene.view(_FLOOR_DEPTH)
    places = (_pixel_centres(side)[:, None] - shift[:, None]) / zoom[:, None, None]
    stripes = np.tanh(2 * np.sin(np.pi * (places / _TILE / scene.scale + 2 * scene.floor)))
    shades = (127.5 + 127.5 * stripes[:, :, None, 1] * stripes[:, None, :, 0]).astype(np.uint8)
    return _FLOOR.take(shades, axis=0)


def depths_inside(scene: Scene, side: int) -> Float[np.ndarray, "f side side colours"]:
    """How far each pixel lies inside the shape of each colour of PALETTE. Outside is negative."""
    pixels = _pixel_centres(side) + 1j * _pixel_centres(side)[:, None]
    centres = (scene.centres @ [1, 1j]).T[..., None, None]
    links = {cast: np.full((len(scene.points), side, side), -1.0) for cast in LINK_COLOURS}
    for one, other in scene.cast.links:
        bone = centres[other] - centres[one]
        along = (pixels - centres[one]) / bone
        inside = _LINK_WIDTH / 2 - np.abs((along - along.real.clip(0, 1)) * bone)
        links[scene.cast] = np.maximum(links[scene.cast], inside)
    discs = scene.seen_radii.T[..., None, None] - np.abs(pixels - centres)
    return np.stack([*links.values(), *discs], axis=-1)


def _pixel_centres(side: int) -> Float[np.ndarray, "side"]:
    return (np.arange(side) + 0.5) / side


def _fixed(lengths: np.ndarray) -> list:
    return (lengths * (_CANVAS << _FRACTION_BITS)).round().astype(int).tolist()
