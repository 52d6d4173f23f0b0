"""The table behind `generate --requests`: one row a video, with columns named as the flags."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uniaction_jax.cli.action_flags import ActionFlags
from uniaction_jax.pipeline import Request
from uniaction_jax.pipeline.many import check_distinct_outputs, refuse
from uniaction_jax.settings import FIELD_TYPES, Settings
from uniaction_jax.tables import Row, read_table

COLUMNS = ("image", "prompt", "output", "condition", "force", "camera", "overlay", *FIELD_TYPES)
_ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_requests(
    table: Path, folder: Path | None, flags: Mapping[str, Any], shard: str | None = None
) -> dict[str, Request]:
    """Requests by their place in the table. `flags` fill blank cells.

    Inputs are found from the table's folder, and outputs from `folder` if one is given.
    """
    index, count = _parse_shard(shard or "0/1")
    requests, problems = {}, {}
    for row in read_table(table, required=("output",)):
        try:
            requests[f"line {row.line}"] = _request(row, table.parent, folder, flags)
        except (ValueError, OSError) as error:
            problems[f"line {row.line}"] = error
    refuse(problems, f"Nothing was generated, because of these rows of {table}:")
    if not requests:
        raise ValueError(f"{table} has no rows.")
    check_distinct_outputs(requests)
    return dict(list(requests.items())[index::count])


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise ValueError(f"Cannot read the shard {text!r}. Write I/N, with I from 0 to N - 1.")
    return int(match[1]), int(match[2])


def _request(row: Row, inputs: Path, outputs: Path | None, flags: Mapping[str, Any]) -> Request:
    cells = {column: value for column, value in row.items() if value not in ("", None)}
    for column in cells.keys() - set(COLUMNS):
        # Other columns are the user's own notes, unless they look like a slip of the pen.
        if meant := difflib.get_close_matches(column, COLUMNS, n=1, cutoff=0.8):
            raise ValueError(f"The column {column!r} is unknown. Rename it, to {meant[0]!r}?")
    image = inputs / Path(str(cells["image"])).expanduser() if "image" in cells else flags["image"]
    prompt = cells.get("prompt", flags["prompt"])
    for name, value in (("image", image), ("prompt", prompt), ("output", cells.get("output"))):
        if value is None:
            raise ValueError(f"It has no {name}.")
    action = ActionFlags(
        condition=tuple(inputs / name for name in _texts(cells.get("condition"))),
        force=_texts(cells.get("force")),
        camera=_texts(cells.get("camera")),
        pixels=flags.get("pixels", False),
    )
    overlay = _ANSWERS.get(str(cells.get("overlay", flags["overlay"])).lower())
    if overlay is None:
        raise ValueError(f"overlay is {cells['overlay']!r}. Write true or false.")
    settings: dict[str, Any] = {
        name: _setting(row, name) if name in cells else flags[name] for name in FIELD_TYPES
    }
    return Request(
        image,
        prompt,
        action.build() or flags["condition"],
        Settings(**settings),
        (outputs or inputs) / Path(str(cells["output"])).expanduser(),
        overlay,
    )


def _texts(cell: object) -> tuple[str, ...]:
    """One value, or in JSON a list of them. A list of numbers is one force."""
    if not isinstance(cell, list):
        return () if cell is None else (str(cell),)
    texts = tuple(map(str, cell))
    return texts if all(isinstance(item, str) for item in cell) else (",".join(texts),)


def _setting(row: Row, name: str) -> object:
    if FIELD_TYPES[name] is str:
        return row[name]
    if str(row[name]).isdecimal():
        return int(row[name])  # a float would round a long seed
    number = row.number(name)
    return int(number) if number.is_integer() else number
