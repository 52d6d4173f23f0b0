import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.evaluation.clips import moving_camera, sliding_disc, texture
from tests.goldens import I2V, I2V_RELEASE
from uniaction_jax import media
from uniaction_jax.actions import FAMILIES, conditions
from uniaction_jax.cli import main
from uniaction_jax.evaluation.suite import Suite
from uniaction_jax.evaluation.suite.variants import variants

SIZE, FRAMES = (96, 160), 3
FORMAT = f"--height=96 --width=160 --num-frames={FRAMES}"
CENTRE = np.array([0.5, 0.5])
RIDER = CENTRE + np.arange(FRAMES)[:, None, None] * (0.01, 0.005)
PROMPT = "<script>alert('é')</script> & co"


def suite(*flags):
    main(["eval", "suite", *" ".join(flags).split()])


def report(folder):
    return json.loads((folder / "report.json").read_text())


def obedient_video(picture, action):
    """What a perfect model would make."""
    if not action:
        return [picture] * FRAMES
    (track,) = action.resolve(FRAMES, SIZE, SIZE).tracks
    if track.family == "camera":
        return moving_camera(picture, "WASDIKJL"[track.present[0].argmax()], FRAMES, 0.04)
    reach = track.uv[0, 1] - CENTRE if track.family == "force" else track.uv[-1, 0] - CENTRE
    offsets = np.linspace(0, 1, FRAMES)[:, None] * reach * SIZE[::-1]
    return sliding_disc(picture, texture(SIZE, 9), CENTRE, offsets)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A suite laid out with no model, filled from its list of requests, and then scored."""
    root = tmp_path_factory.mktemp("suite")
    for seed in (0, 1):
        Image.fromarray(texture((192, 320), seed)).save(root / f"scène {seed}.png")
    conditions.save_condition(root / "push.json", conditions.force(CENTRE, (0.52, 0.5)))
    conditions.save_condition(root / "ride.csv", conditions.pose("rider", RIDER))
    conditions.save_condition(root / "turn.npz", conditions.camera("J"))
    media.write_video(root / "true.mp4", [texture(SIZE, 0)] * FRAMES, 16)
    rows = [
        ("0", "push.json", "true.mp4"),
        ("1", "push.json", ""),
        ("0", "ride.csv", ""),
        ("1", "turn.npz", ""),
    ]
    lines = [f"scène {seed}.png;{PROMPT};{action};{truth}" for seed, action, truth in rows]
    (root / "cases.csv").write_text(
        "\n".join(["Image;Prompt;Condition;Reference", *lines]), "utf-8"
    )
    run = root / "run"
    suite(f"--cases={root}/cases.csv --output={run} --counterfactuals", FORMAT)
    for request in map(json.loads, (run / "requests.jsonl").read_text().splitlines()):
        action = request["condition"] and conditions.load_condition(run / request["condition"])
        frames = obedient_video(media.read_image(run / request["image"]), action)
        media.write_video(run / request["output"], frames, 16)
    suite(f"--output={run}")
    return run


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_an_obedient_model_scores_high_beside_its_no_action_video(finished):
    families = report(finished)["families"]
    totals = {name: family["all"] for name, family in families.items()}
    assert {name: total["videos"] for name, total in totals.items()} == {
        "force": 8,
        "rider": 3,
        "camera": 8,
    }
    assert min(total["score"]["mean"] for total in totals.values()) > 0.97
    force = totals["force"]
    assert force["score"]["low"] <= force["score"]["mean"] <= force["score"]["high"]
    assert force["no_action"]["mean"] == 0
    assert families["rider"]["variants"]["mirrored"]["no_action"]["mean"] == 0
    assert families["force"]["estimators"] == ["opencv-dis"]
    psnr = families["force"]["similarity"]["psnr"]
    assert psnr["score"]["mean"] < psnr["no_action"]["mean"]


def test_the_page_shows_every_video_and_keeps_prompts_as_text(finished):
    page = (finished / "report.html").read_text("utf-8")
    assert "<script>alert" not in page and "&lt;script&gt;alert('é')" in page
    for row in report(finished)["trials"]:
        assert f'src="{row["overlay"]}"' in page and (finished / row["overlay"]).exists()


def test_only_changed_videos_are_scored_again_and_runs_compare_pairwise(finished, copy, capsys):
    run = Suite.open(copy)
    trial = run.trials[0]
    shutil.copy(run.no_action_file(trial, ".mp4"), run.file(trial, ".mp4"))
    with pytest.raises(SystemExit):
        suite(f"--output={copy} --stages=report")
    assert "has not been scored since it last changed" in capsys.readouterr().err
    before = {path: path.stat().st_mtime_ns for path in copy.glob("*/*")}
    suite(f"--output={copy} --compare={finished}")
    rewritten = {path for path, time in before.items() if path.stat().st_mtime_ns != time}
    assert rewritten == {run.file(trial, ".score.json"), run.file(trial, "-overlay.mp4")}
    force = report(copy)["families"]["force"]["all"]
    assert (force["wins"], force["losses"]) == (0, 1)
    assert force["difference"]["mean"] == pytest.approx(-1 / 8, abs=0.01)


def test_outside_trackers_take_over_where_their_files_are(copy):
    run = Suite.open(copy)
    ride, turn = run.trials[2:4]
    still = {"measured_px": np.zeros((FRAMES, 1, 2)), "measured_valid": np.ones((FRAMES, 1), bool)}
    np.savez(run.file(ride, ".rider.tracks.npz"), **still, estimator="cotracker3")
    for path in (run.file(turn, ".pose.npz"), run.no_action_file(turn, ".pose.npz")):
        np.savez(path, data=np.tile(np.eye(4), (FRAMES, 1, 1)), inds=np.arange(FRAMES))
    suite(f"--output={copy}")
    families = report(copy)["families"]
    assert families["rider"]["variants"]["given"]["score"]["mean"] == 0
    assert families["rider"]["estimators"] == ["cotracker3", "opencv-lucas-kanade"]
    assert families["camera"]["all"]["score"]["undefined"] == 1


def test_a_suite_refuses_other_cases_other_folders_and_missing_videos(finished, copy, capsys):
    cases = f"--cases={finished.parent}/cases.csv {FORMAT}"
    next(copy.glob("*/no-action.mp4")).unlink()
    for flags, message in (
        (f"{cases} --output={copy}", "other cases or sizes"),
        (f"{cases} --output={finished.parent}", "not empty"),
        (f"--cases={finished.parent}/cases.csv --output={copy}/new", "ride of scène 0.png"),
        (f"--output={copy}", "1 of the suite's 21 videos are missing"),
        (f"--output={copy} --stages=generate", "needs --base-model"),
    ):
        with pytest.raises(SystemExit):
            suite(flags)
        assert message in capsys.readouterr().err


def test_counterfactuals_turn_in_pixels_and_start_where_the_image_is():
    action = conditions.force(CENTRE, (0.65, 0.5)) + conditions.pose("hand", RIDER.repeat(12, 1))
    made = dict(variants(action, FAMILIES, FRAMES, SIZE))
    heads = [made[name].track("force").uv[0, 1] for name in ("rotated-left", "reversed", "frozen")]
    np.testing.assert_allclose(heads, [(0.5, 0.25), (0.35, 0.5), (0.65, 0.5)], atol=1e-6)
    np.testing.assert_allclose(made["mirrored"].track("hand").uv[::2, 0], [CENTRE, (0.48, 0.51)])


def test_a_model_generates_an_example_folder_once(tmp_path):
    example = tmp_path / "examples" / "ball"
    example.mkdir(parents=True)
    Image.fromarray(texture(SIZE)).save(example / "first-frame.png")
    (example / "prompt.txt").write_text("A ball rolls.\n")
    conditions.save_condition(example / "right.npz", conditions.force(CENTRE, (0.6, 0.5)))
    flags = (
        f"--cases={example.parent} --output={tmp_path}/run --base-model={I2V}",
        f"--checkpoint-dir={I2V_RELEASE} --num-frames=5 --steps=1",
    )
    suite(*flags)
    video = tmp_path / "run" / "000-ball" / "000-right.mp4"
    assert media.read_metadata(video)["condition"]["actions"][0]["task"] == "force"
    assert report(tmp_path / "run")["format"]["height"] == 48
    written = video.stat().st_mtime_ns
    suite(*flags)
    assert video.stat().st_mtime_ns == written
