import json

import numpy as np
import pytest

from tests.goldens import INPUTS
from uniaction_jax.actions import Condition, npz
from uniaction_jax.actions.conditions import (
    camera,
    force,
    hand_pose,
    load_condition,
    panda,
    pose,
    save_condition,
)

POINTS = np.random.default_rng(0).uniform(-0.1, 1, (5, 12, 2))
POSES = hand_pose(POINTS * 100, pixels=True, fps=30) + pose("crane", POINTS[:, :3])
EVERYTHING = POSES + camera("W:2,-:1,A+L") + force((0, 0), (1, 1), 3) + force((0.1, 0.2), (0.3, 1))


def assert_same(actual, expected):
    np.testing.assert_equal(*([vars(track) for track in c.tracks] for c in (actual, expected)))


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("a.npz", EVERYTHING),
        ("a.json", EVERYTHING),
        ("poignée gauche.CSV", POSES),
        ("a.npz", force((0.1, 0.2), (0.3, 0.4), 8)),
        ("a.npz", Condition()),
    ],
)
def test_a_saved_condition_loads_exactly(tmp_path, name, condition):
    save_condition(tmp_path / name, condition)
    assert_same(load_condition(tmp_path / name), condition)
    with pytest.raises(FileExistsError):
        save_condition(tmp_path / name, condition)


@pytest.mark.parametrize("name", ["force.npz", "camera.npz", "hand.npz", "robot.npz"])
def test_an_official_action_is_saved_in_the_official_layout(tmp_path, name):
    save_condition(tmp_path / name, load_condition(INPUTS / name))
    ours, official = (
        {key: (array.dtype, array.shape) for key, array in np.load(folder / name).items()}
        for folder in (tmp_path, INPUTS)
    )
    assert ours == official


def test_json_may_be_one_record_in_pixels_with_null_points(tmp_path):
    path = tmp_path / "dot.json"
    path.write_text(json.dumps({"task": "dot", "uv": [[[40, 30]], [[None, None]]]}), "utf-8-sig")
    expected = pose("dot", [[[40, 30]], [[np.nan] * 2]], pixels=True)
    assert_same(load_condition(path, pixels=True), expected)


def test_a_spreadsheet_of_named_points_and_mediapipe_landmarks(tmp_path):
    path = tmp_path / "hands.csv"
    path.write_text(
        "My hands;;\n\nTask;Frame;Point;X;Y;Confidence;Side\nhand;0;left_wrist;0,5;0,25;0,9;\n"
        "Hand;1;left_index;0,5;0,75;0,2;\nhand;2;8;0,125;0,75;;Right\n"
    )
    uv = np.full((3, 12, 2), np.nan)
    uv[0, 0], uv[2, 8] = (0.5, 0.25), (0.125, 0.75)
    assert_same(load_condition(path), hand_pose(uv))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "ends in .npz, .json or .csv"),
        ("a.npz", "PK", "not a whole NPZ"),
        ("a.json", "{", "Expecting"),
        ("a.json", "3", "wrong type"),
        ("a.json", '{"task": "force", "start": [0, 0]}', "'end' is missing"),
        ("a.json", '{"version": 2}', "version 2"),
        ("a.csv", "task,frame,point,x,y\nhand,0,palm,1,1", "'palm'.*left_wrist"),
        ("a.csv", "task,frame,point,x,y\nhands,0,left_wrist,1,1", "'hands' has no named"),
        ("a.csv", "task,frame,point,x,y\n", "no points"),
        ("a.csv", "task,frame,point,x,y\nhand,0.5,0,1,1", "line 2: frame is 0.5"),
        ("a.csv", "task,frame,point,x,y\nhand,0,0,1,1\nhand,0,0,1,1", "line 3: .* twice"),
        ("a.csv", "task,frame,point,x,y\nhand,0,0,320,200", "looks like pixels"),
        ("a.csv", "task,frame,point,x,y\ndots,99999,99999,1,1", "past the limit"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_condition(tmp_path / name)


def test_npz_files_with_pickles_or_past_the_limit_are_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "pickled.npz", task="hand", uv=POINTS, visible=None)
    with pytest.raises(ValueError, match=r"visible.npy is not a plain array"):
        load_condition(tmp_path / "pickled.npz")
    monkeypatch.setattr(npz, "MAX_UNPACKED_BYTES", 2**20)
    np.savez_compressed(tmp_path / "large.npz", uv=np.zeros(2**18))
    with pytest.raises(ValueError, match="unpacks to 2 MiB; the limit is 1 MiB"):
        load_condition(tmp_path / "large.npz")


def test_csv_refuses_what_it_cannot_hold_and_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="only poses"):
        save_condition(tmp_path / "a.csv", EVERYTHING)
    assert not list(tmp_path.iterdir())


def test_files_may_hold_points_in_space_or_camera_poses(tmp_path):
    lens = [[100, 0, 40], [0, 100, 24], [0, 0, 1]]
    np.savez(tmp_path / "a.npz", task="dot", xyz=[[[0.2, 0, 2]], [[0, 0.2, 2]]], intrinsics=lens)
    assert_same(
        load_condition(tmp_path / "a.npz"), pose("dot", [[[50, 24]], [[40, 34]]], pixels=True)
    )
    forward = np.tile(np.eye(4), (5, 1, 1))
    forward[:, 2, 3] = np.arange(5)
    np.savez(tmp_path / "b.npz", task="camera", camera_to_world=forward)
    assert_same(load_condition(tmp_path / "b.npz"), camera("W:4"))


def test_files_may_hold_a_pandas_joint_angles(tmp_path):
    view = np.eye(4)
    view[2, 3] = 2
    arm = {"joint_positions": np.full((2, 7), 0.3), "gripper_position": [0, 1]}
    calibration = {"intrinsics": np.diag([100, 100, 1]), "world2cam": view}
    np.savez(tmp_path / "a.npz", task="robot", **arm, **calibration)
    assert_same(load_condition(tmp_path / "a.npz"), panda(*arm.values(), **calibration))


def test_a_misnamed_field_is_reported(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{"task": "Force", "start": [0, 0], "end": [1, 1], "frame": 8.0, "pixel": 1}')
    with pytest.warns(UserWarning, match=r"\['pixel'\] are ignored"):
        assert_same(load_condition(path), force((0, 0), (1, 1), 8))
