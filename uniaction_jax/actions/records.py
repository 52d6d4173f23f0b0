"""A condition as plain records, with the official file's field names: one record an action."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from uniaction_jax.actions import builders
from uniaction_jax.actions.camera_paths import camera_path
from uniaction_jax.actions.condition import Condition
from uniaction_jax.actions.families import CAMERA, FAMILIES, FORCE, HAND, ROBOT
from uniaction_jax.actions.kinematics import panda
from uniaction_jax.actions.projection import pose_3d
from uniaction_jax.actions.tracks import Forces, Keys, Track

VERSION = 1

_FIELDS = (
    *("version", "task", "start", "end", "frame", "key", "uv", "visible", "side", "pixels", "fps"),
    *("xyz", "intrinsics", "world2cam", "camera_to_world", "joint_positions", "gripper_position"),
)


def to_records(condition: Condition) -> list[dict[str, Any]]:
    """Fields at their defaults are left out, so an official action gives an official record."""
    return [record for track in condition.tracks for record in _records(track)]


def _records(track: Track) -> list[dict[str, Any]]:
    common = {"task": track.family} | _given(pixels=track.in_pixels, fps=track.fps)
    if isinstance(track, Keys):
        return [common | {"key": builders.spell_keys(track)}]
    if isinstance(track, Forces):
        return [
            common | {"start": start, "end": end} | _given(frame=frame)
            for frame, (start, end) in enumerate(track.uv)
            if not np.isnan(start).any()
        ]
    return [common | {"uv": np.nan_to_num(track.uv), "visible": track.present}]


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def from_records(records: Iterable[Mapping[str, Any]], pixels: bool = False) -> Condition:
    """`pixels` is the unit of the records that do not state one."""
    try:
        return sum((_build({"pixels": pixels, **record}) for record in records), Condition())
    except KeyError as error:
        raise ValueError(
            f"The field {error} is missing. An action has 'task', and then 'start' and 'end' "
            "(force), 'key' (camera) or 'uv' (hand, robot and other poses)."
        ) from error
    except TypeError as error:
        raise ValueError(f"An action's field has the wrong type: {error}.") from error


def _build(record: Mapping[str, Any]) -> Condition:
    task, pixels = str(record["task"]).strip(), record["pixels"]
    if task.lower() in (family.name for family in FAMILIES):
        task = task.lower()
    if unknown := record.keys() - _FIELDS:
        warnings.warn(
            f"The {task} action's fields {sorted(unknown)} are ignored. Those that are read: "
            f"{', '.join(_FIELDS)}.",
            stacklevel=1,
        )
    if pixels not in (True, False):
        raise ValueError(f"The field 'pixels' is true or false, not {pixels!r}.")
    if task == FORCE.name:
        return builders.force(record["start"], record["end"], record.get("frame", 0), pixels=pixels)
    visible, fps = record.get("visible"), record.get("fps")
    if "camera_to_world" in record:
        return camera_path(np.asarray(record["camera_to_world"], float), fps=fps)
    if task == CAMERA.name:
        return builders.camera(record["key"])
    if "joint_positions" in record:
        arm = record["joint_positions"], record["gripper_position"]
        return panda(*arm, record["intrinsics"], record["world2cam"], fps=fps)
    if "xyz" in record:
        calibration = record["intrinsics"], record.get("world2cam")
        return pose_3d(task, record["xyz"], *calibration, visible, fps=fps)
    uv = record["uv"]
    if task == HAND.name:
        return builders.hand_pose(uv, visible, side=record.get("side"), pixels=pixels, fps=fps)
    if task == ROBOT.name:
        return builders.robot_pose(uv, visible, pixels=pixels, fps=fps)
    return builders.pose(task, uv, visible, pixels=pixels, fps=fps)


def to_json(condition: Condition) -> dict[str, Any]:
    """A value for `json.dumps` that `from_json` reads back exactly."""
    actions = [
        {name: np.asarray(value).tolist() for name, value in record.items()}
        for record in to_records(condition)
    ]
    return {"version": VERSION, "actions": actions}


def from_json(document: Any, pixels: bool = False) -> Condition:
    """Read what `to_json` gives, a bare list of records, or one record."""
    if not isinstance(document, Mapping):
        return from_records(document, pixels)
    if document.get("version", VERSION) not in (VERSION, str(VERSION)):
        raise ValueError(
            f"The action has format version {document['version']}, and this release reads "
            f"version {VERSION}. Upgrade uniaction-jax."
        )
    return from_records(document.get("actions", [document]), pixels)
