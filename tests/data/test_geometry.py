import numpy as np
import pytest

from uniaction_jax.actions import FAMILIES, conditions
from uniaction_jax.actions.builders import spell_keys
from uniaction_jax.actions.kinematics import panda_points
from uniaction_jax.data.forces import arrow_head

LENS = [[100, 0, 50], [0, 100, 40], [0, 0, 1]]
SIZE = np.array([832, 480])


@pytest.mark.parametrize(
    ("tail", "degrees", "strength", "head"),
    [
        ((416, 360), 30, 0.5, (506.067, 308)),
        ((416, 360), 0, 0, (432.001, 360)),
        ((417, 353), 315, 0, (432.001, 368.001)),
        ((800, 240), 0, 1, (827.9, 240)),
    ],
)
def test_arrows_are_the_official_ones(tail, degrees, strength, head):
    np.testing.assert_allclose(arrow_head(np.array(tail), degrees, strength, SIZE), head, atol=6e-4)


@pytest.mark.parametrize(("x", "message"), [(820, "too near"), (831.5, "outside")])
def test_an_arrow_with_no_room_is_refused(x, message):
    with pytest.raises(ValueError, match=message):
        arrow_head(np.array([x, 240]), 0, 1, SIZE)


def test_the_panda_at_a_known_pose():
    points = panda_points([[0, 0, 0, -np.pi / 2, 0, np.pi / 2, 0]] * 2, [0, 1])
    x = [0, 0, 0, 0, 0, 0.0825, 0.2745, 0.4665, *[0.5545] * 4]
    z = [0, 0.1665, 0.333, 0.491, 0.649, 0.649, 0.69025, 0.7315, 0.7315, 0.6245, 0.5245, 0.5245]
    np.testing.assert_allclose(points[0].T, [x, [0] * 10 + [-0.04, 0.04], z], atol=1e-12)
    np.testing.assert_allclose(points[1, 10], points[1, 11])


def test_joint_angles_in_degrees_are_refused():
    with pytest.raises(ValueError, match="radians"):
        conditions.panda([[0, 0, 0, -90, 0, 90, 0]], [0], LENS, np.eye(4))


def test_points_are_projected_and_those_behind_the_camera_dropped():
    world2cam = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 1]]  # it looks along x, and z is up
    pose = conditions.pose_3d("arm", [[[1, -0.5, 0.2], [-2, 0, 0]]], LENS, world2cam)
    np.testing.assert_allclose(pose.tracks[0].uv, [[[75, 30], [np.nan, np.nan]]])


def test_a_transposed_calibration_is_refused():
    world2cam = np.eye(4)
    world2cam[3, 2] = 2
    with pytest.raises(ValueError, match="transposed"):
        conditions.pose_3d("arm", [[[0, 0, 1]]], LENS, world2cam)


def fly(*legs):
    """Poses from (steps, shift, degrees about x, degrees about y), from an arbitrary start."""

    def move(shift, pitch, yaw):
        (cx, cy), (sx, sy) = (f(np.radians([pitch, yaw])) for f in (np.cos, np.sin))
        matrix = np.eye(4)
        matrix[:3, :3] = np.dot(
            [[1, 0, 0], [0, cx, -sx], [0, sx, cx]], [[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]]
        )
        matrix[:3, 3] = shift
        return matrix

    poses = [move((5, 6, 7), 40, 110)]
    for count, *motion in legs:
        for _ in range(count):
            poses.append(poses[-1] @ move(*motion))
    return np.array(poses)


def keys(condition):
    return spell_keys(condition.tracks[0])


def test_every_key_follows_from_its_motion():
    shifts = [(0, 0, 0.1), (-0.1, 0, 0), (0, 0, -0.1), (0.1, 0, 0)]
    turns = [(1, 0), (-1, 0), (0, -1), (0, 1)]
    poses = fly(*((5, shift, 0, 0) for shift in shifts), *((5, 0, *turn) for turn in turns))
    assert keys(conditions.camera_path(poses)) == "W:5,A:5,S:5,D:5,I:5,K:5,J:5,L:5"


def test_chords_rests_drift_and_jitter():
    legs = [(6, (0.1, 0, 0.1), 0, 1), (4, 0, 0, 0.1), (1, 0, 0, 5), (4, (0, 0.1, 0), 0, 0)]
    poses = fly(*legs, (5, (0.02, 0, 0.1), 0, 0))
    assert keys(conditions.camera_path(poses)) == "W+D+L:6,-:9,W:5"
    assert not conditions.camera_path(fly((8, 0, 0, 0)))


def test_poses_are_resampled_to_the_videos_rate(tmp_path):
    np.save(tmp_path / "poses.npy", fly((60, (0, 0, 0.02), 0, 0), (30, 0, 0, -0.5)))
    assert keys(conditions.camera_path(tmp_path / "poses.npy", fps=60)) == "W:16,J:8"


def test_realestate10k_holds_world_to_camera_matrices_and_microseconds(tmp_path):
    lines = [
        " ".join(map(str, [9e6 + n * 250_000, 0.5, 0.9, 0.5, 0.5, 0, 0, *world2cam[:3].flat]))
        for n, world2cam in enumerate(np.linalg.inv(fly((4, (0, 0, 0.2), 0, 5))))
    ]
    (tmp_path / "path.txt").write_text("\n".join(["a-url", *lines, ""]))
    condition = conditions.camera_path(tmp_path / "path.txt")
    assert keys(condition) == "W+L:16"
    assert len(condition.elements(FAMILIES).valid) == 32
    (tmp_path / "path.txt").write_text("a-url\n1 2 3\n")
    with pytest.raises(ValueError, match=r"path\.txt is neither.*19 numbers"):
        conditions.camera_path(tmp_path / "path.txt")


@pytest.mark.parametrize(
    "poses", [np.zeros((5, 4, 4)), np.eye(4), np.eye(4)[None], np.zeros((5, 7))]
)
def test_what_is_no_camera_path_is_refused(poses):
    with pytest.raises(ValueError, match="camera"):
        conditions.camera_path(poses)
