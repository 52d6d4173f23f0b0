"""Score each trial and its no-action video. A score is kept until a file that it used changes."""

import functools
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from uniaction_jax import evaluation, media
from uniaction_jax.actions.families import CAMERA
from uniaction_jax.actions.tracks import Forces, Keys, Pose, Track
from uniaction_jax.evaluation.camera import CameraPath
from uniaction_jax.evaluation.documents import read_document, write_document
from uniaction_jax.evaluation.pose import PointTracks, is_static
from uniaction_jax.evaluation.similarity import Lpips, similarity_score
from uniaction_jax.evaluation.suite.plan import REQUESTS, Suite, Trial
from uniaction_jax.media.images import Frames
from uniaction_jax.progress import track

SCHEMA = "uniaction-suite-score-v1"
SCORE = ".score.json"

type Result = dict[str, Any]


def score_suite(suite: Suite, lpips: Lpips | None = None) -> None:
    videos = {path for trial in suite.trials for path in _videos(suite, trial)}
    if missing := sorted(path for path in videos if not path.exists()):
        raise FileNotFoundError(
            f"{len(missing)} of the suite's {len(videos)} videos are missing, such as "
            f"{missing[0]}. Give --base-model to generate them, or make those listed in "
            f"{suite.folder / REQUESTS} with any model."
        )
    scorer = _Scorer(suite, lpips)
    for trial in track(sorted(suite.trials), "Scoring"):
        kept = read_score(suite, trial)
        if kept is None or (lpips and trial.reference and kept["similarity"]["lpips"] is None):
            fields = {"inputs": _fingerprint(suite, trial)} | scorer.score(trial)
            write_document(suite.file(trial, SCORE), SCHEMA, fields)


def read_score(suite: Suite, trial: Trial) -> Result | None:
    """None if the trial has no score, or one from files that have changed since."""
    path = suite.file(trial, SCORE)
    score = read_document(path, SCHEMA) if path.exists() else None
    return score if score and score["inputs"] == _fingerprint(suite, trial) else None


def _videos(suite: Suite, trial: Trial) -> tuple[Path, Path]:
    return suite.file(trial, ".mp4"), suite.no_action_file(trial, ".mp4")


def _camera_files(suite: Suite, trial: Trial) -> tuple[Path, Path]:
    return suite.file(trial, ".pose.npz"), suite.no_action_file(trial, ".pose.npz")


def _fingerprint(suite: Suite, trial: Trial) -> dict[str, int]:
    """Checksums, not dates, so that a suite can be copied between machines."""
    outside_tracks = (suite.folder / trial.scene).glob(f"{trial.name}.*tracks.npz")
    paths = [*_videos(suite, trial), *_camera_files(suite, trial), *outside_tracks]
    return {path.name: zlib.crc32(path.read_bytes()) for path in paths if path.exists()}


class _Scorer:
    """Trials come scene by scene, so the no-action video is decoded and measured once."""

    def __init__(self, suite: Suite, lpips: Lpips | None) -> None:
        self.suite, self.lpips = suite, lpips
        self.frames = functools.lru_cache(3)(self._frames)
        self.camera_path = functools.lru_cache(3)(self._camera_path)

    def score(self, trial: Trial) -> Result:
        video, no_action = _videos(self.suite, trial)
        families = {}
        for action in self.suite.condition(trial).tracks:
            method = {Forces: self._force, Keys: self._camera, Pose: self._pose}[type(action)]
            ours, baseline = method(trial, action)
            families[action.family] = {"action": ours, "no_action": baseline}
        scores: Result = {"families": families}
        if trial.reference:
            truth = self.frames(Path(trial.reference))
            for name, path in (("similarity", video), ("no_action_similarity", no_action)):
                scores[name] = similarity_score(self.frames(path), truth, self.lpips)
        return scores

    def _frames(self, path: Path) -> Frames:
        video = self.suite.format
        frames = media.read_video(path, video.size).frames
        if len(frames) != video.num_frames:
            raise ValueError(
                f"{path} has {len(frames)} frames; the suite needs {video.num_frames}."
            )
        return frames

    def _camera_path(self, video: Path) -> CameraPath:
        return evaluation.estimate_camera_path(self.frames(video))

    def _force(self, trial: Trial, forces: Track) -> list[Result]:
        clips = map(self.frames, _videos(self.suite, trial))
        return [evaluation.score_force_video(clip, forces, trial.force_kind) for clip in clips]

    def _pose(self, trial: Trial, pose: Track) -> list[Result]:
        size, results = self.suite.format.size, []
        for video, role in zip(_videos(self.suite, trial), ("", ".no-action"), strict=True):
            outside = self.suite.file(trial, f"{role}.{pose.family}.tracks.npz")
            if outside.exists():
                tracks = PointTracks.load(outside)
            else:
                tracks = evaluation.track_points(self.frames(video), pose)
            try:
                results.append(evaluation.pose_score(pose, tracks, size, is_static(pose, size)))
            except ValueError as error:
                raise ValueError(f"{outside}: {error}") from error
        return results

    def _camera(self, trial: Trial, keys: Track) -> list[Result]:
        """The no-action video, having no null of its own, is set beside a still camera."""
        used = np.flatnonzero(keys.present.any(axis=0))
        if len(used) != 1:
            return [{"score": None, "undefined_reason": "several_keys", "estimator": None}] * 2
        outside = _camera_files(self.suite, trial)
        if outside[0].exists():
            held, null = map(CameraPath.load, outside)
        else:
            held, null = map(self.camera_path, _videos(self.suite, trial))
        key, num_frames = CAMERA.identities[used[0]], self.suite.format.num_frames
        still = CameraPath.from_motion(np.zeros((num_frames, 6)), null.estimator)
        return [
            evaluation.camera_score(one, other, key, num_frames)
            for one, other in ((held, null), (null, still))
        ]
