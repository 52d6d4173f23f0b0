"""Poses as CSV: a row for each point on each frame."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from uniaction_jax.actions import records
from uniaction_jax.actions.condition import Condition
from uniaction_jax.actions.families import FAMILIES, HAND
from uniaction_jax.actions.tracks import MAX_FRAMES, Pose
from uniaction_jax.tables import Row, read_table

COLUMNS = ("task", "frame", "point", "x", "y")
MAX_GRID_CELLS = 2**24

_IDENTITIES = {family.name: family.identities for family in FAMILIES}
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

type _Cells = dict[tuple[int, int], tuple[float, float, float]]  # (frame, point): x, y, confidence


def read_tracks(path: Path, pixels: bool) -> Condition:
    """Optional columns: visible (or confidence), side, fps and pixels. An absent row is hidden."""
    poses: dict[tuple[tuple[str, Any], ...], _Cells] = defaultdict(dict)
    for row in read_table(path, COLUMNS):
        try:
            cells = poses[tuple(_settings(row, pixels).items())]
            place = _whole(row, "frame"), _point(row)
            if place in cells:
                raise ValueError(f"point {row['point']} of frame {row['frame']} is given twice.")
            x, y = (_coordinate(row, axis) for axis in "xy")
            cells[place] = x, y, _confidence(row)
        except ValueError as error:
            raise ValueError(f"{path}: line {row.line}: {error}") from error
    if not poses:
        raise ValueError(f"{path} has a header but no points.")
    frames = 1 + max(frame for cells in poses.values() for frame, _ in cells)
    try:
        return records.from_records(
            _record(dict(settings), cells, frames) for settings, cells in poses.items()
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _settings(row: Row, pixels: bool) -> dict[str, Any]:
    if not row["task"]:
        raise ValueError("task is empty. Name the family on every row, such as hand or robot.")
    return {
        "task": row["task"].lower() if row["task"].lower() in _IDENTITIES else row["task"],
        "side": row.get("side", "").lower(),
        "fps": row.number("fps") if row.get("fps") else None,
        "pixels": bool(_flag(row, "pixels")) if row.get("pixels") else pixels,
    }


def _flag(row: Row, column: str) -> float:
    word = row[column].lower()
    return _TRUTH[word] if word in _TRUTH else row.number(column)


def _confidence(row: Row) -> float:
    given = [column for column in ("visible", "visibility", "confidence") if row.get(column)]
    return min((_flag(row, column) for column in given), default=1.0)


def _coordinate(row: Row, column: str) -> float:
    return np.nan if row[column].lower() in ("", "nan") else row.number(column)


def _whole(row: Row, column: str) -> int:
    value = row.number(column)
    if value % 1 or not 0 <= value < MAX_FRAMES:
        raise ValueError(
            f"{column} is {row[column]}, not a whole number from 0 to {MAX_FRAMES - 1:,}."
        )
    return int(value)


def _point(row: Row) -> int:
    names, name = _IDENTITIES.get(row["task"].lower(), ()), row["point"].lower()
    if name in names:
        return names.index(name)
    if names and not name[:1].isdigit():
        raise ValueError(f"point is {name!r}. Write a number, or one of {', '.join(names)}.")
    if name[:1].isalpha():
        raise ValueError(
            f"point is {name!r}, but the task {row['task']!r} has no named points. Write a "
            "number, or hand or robot as the task."
        )
    return _whole(row, "point")


def _record(settings: dict[str, Any], cells: _Cells, frames: int) -> dict[str, Any]:
    points = 1 + max(point for _, point in cells)
    layouts = [len(_IDENTITIES.get(settings["task"], ()))]
    if settings["task"] == HAND.name:
        layouts = [6, 21] if settings["side"] else [*layouts, 21, 42]
    points = next((count for count in layouts if count >= points), points)
    if frames * points > MAX_GRID_CELLS:
        raise ValueError(
            f"{frames:,} frames of {points:,} points are past the limit of {MAX_GRID_CELLS:,}."
        )
    grid = np.full((frames, points, 3), np.nan, np.float32)
    grid[*np.transpose(list(cells))] = list(cells.values())
    return settings | {"uv": grid[..., :2], "visible": grid[..., 2]}


def write_tracks(path: Path, condition: Condition) -> None:
    if not condition or not all(isinstance(track, Pose) for track in condition.tracks):
        raise ValueError("A CSV file holds only poses. Save other actions as .npz or .json.")
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow((*COLUMNS, "pixels", "fps"))
        for track in condition.tracks:
            for frame, point in np.ndindex(track.uv.shape[:2]):
                place = ("" if np.isnan(value) else value for value in track.uv[frame, point])
                writer.writerow((track.family, frame, point, *place, track.in_pixels, track.fps))
