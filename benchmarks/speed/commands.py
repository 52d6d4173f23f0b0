"""The `uniaction` commands, each as a user would run it on the benchmark's checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.worker import PROMPT
from uniaction_jax import conditions, media

CLIPS = 8


def commands(folder: Path) -> Iterator[tuple[str, list[object]]]:
    """Labels and arguments, in order: the first of a pair finds the compile cache cold."""
    frames = np.load(folder / "given.npz")["video"][0]
    image, video, force, hand = (folder / n for n in ("a.png", "a.mp4", "force.npz", "hand.npz"))
    Image.fromarray(frames[0]).save(image)
    media.write_video(video, frames, 16)
    conditions.save_condition(force, conditions.force((0.4, 0.6), (0.55, 0.6)))
    drift = np.linspace(0, 0.3, len(frames))[:, None, None]
    conditions.save_condition(
        hand, conditions.hand_pose(drift + np.linspace(0.2, 0.6, 24).reshape(12, 2))
    )
    rows = (f"a.mp4,clip {number},force.npz" for number in range(CLIPS))
    (folder / "clips.csv").write_text("\n".join(["video,prompt,condition", *rows]))

    base, size = ["--base-model", folder / "wan"], dict(zip("fhw", frames.shape, strict=False))
    sizes = ["--num-frames", size["f"], "--height", size["h"], "--width", size["w"]]
    generate = ["generate", *base, "--checkpoint-dir", folder / "release", "--image", image]
    generate += [
        "--prompt",
        PROMPT,
        "--condition",
        force,
        "--output",
        folder / "b.mp4",
        "--overwrite",
    ]
    scores = {
        "force": ["--condition", force, "--kind", "ball"],
        "pose": ["--condition", hand],
        "camera": ["--null-video", folder / "b.mp4", "--key", "W"],
        "similarity": ["--reference", folder / "b.mp4"],
    }
    yield "--help", ["--help"]
    for cache in ("cold", "warm"):
        yield f"generate, 1 step, {cache}", [*generate, "--steps", 1]
    yield "generate", generate
    for cache in ("cold", "warm"):
        yield f"demo, {cache}", ["demo", "--output", folder / f"demo-{cache}"]
    cached = folder / "cache"
    yield (
        f"cache, {CLIPS} clips",
        ["cache", *base, "--sources", folder / "clips.csv", "--output", cached, *sizes],
    )
    train = ["train", *base, "--cache-manifest", cached, "--checkpoint-dir", folder / "release"]
    yield (
        "train, 2 updates of 2",
        [*train, "--max-updates", 2, "--batch-size", 2, "--output", folder / "run"],
    )
    yield "convert to Orbax", ["convert", folder / "wan", folder / "orbax", "--to", "orbax"]
    for name, flags in scores.items():
        yield (
            f"eval {name}",
            ["eval", name, "--video", video, *flags, "--output", folder / f"{name}-score.json"],
        )
