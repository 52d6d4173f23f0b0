"""Build, load and save actions. Coordinates are fractions of your image, as a viewer shows it."""

from uniaction_jax.actions.builders import camera, force, hand_pose, pose, robot_pose
from uniaction_jax.actions.files import load_condition, save_condition
from uniaction_jax.actions.records import from_json, to_json

__all__ = [
    "camera",
    "force",
    "from_json",
    "hand_pose",
    "load_condition",
    "pose",
    "robot_pose",
    "save_condition",
    "to_json",
]
