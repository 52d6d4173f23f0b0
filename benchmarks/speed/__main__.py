"""Time everything that users call, beside Diffusers where it has the feature.

    python -m benchmarks.speed --peer PYTHON_WITH_DIFFUSERS [--only SECTION...] [--full]

`--full` is A14B on one GPU, and needs 90 GB of disk; otherwise sizes are reduced for a CPU. The
sides take turns, each in a process of its own, with the same random weights and inputs.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speed.commands import commands, growth
from benchmarks.speed.worker import STEPS
from benchmarks.workloads import FULL, REDUCED, relative_error

# Step reuse looks at values, so it cannot be timed on random weights. This is how many of the 20
# steps run the model when the toy model samples with `fast`.
FAST_STEPS = 10
CODEC_CLIPS = ((9, 64, 96), (25, 96, 160))  # for the real VAE on a CPU
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


class Row(NamedTuple):
    label: str
    ours: str
    theirs: str | None = None
    baseline: str | None = None  # another job of ours, for what Diffusers lacks


# Each list is one process a side. Rows that quantise or compile the DiT stand apart.
SECTIONS = {
    "codecs": [
        [
            Row("text encoding", "text", "text"),
            Row("first-frame encoding", "first_frame", "first_frame"),
            Row("clip encoding", "encode", "encode"),
            Row("decoding", "decode", "decode"),
            Row("mp4 writing", "write_mp4"),
        ]
    ],
    "passes": [
        [
            Row("pass", "dit_pass", "dit_pass"),
            *(
                Row(f"pass with {family}", f"dit_pass:{count}", baseline="dit_pass")
                for family, count in {"force": 2, "camera": 80, "robot": 500, "hand": 972}.items()
            ),
        ],
        [
            Row("pass, against torch.compile", "dit_pass", "dit_pass:compiled"),
            Row("pass with ten times a hand", "dit_pass:9720", baseline="dit_pass:972"),
        ],
    ],
    "video": [
        [
            Row("whole video", "video", "video"),
            Row("denoising", "denoise"),
            Row("denoising, distilled", "denoise:1", baseline="denoise"),
        ],
        [
            Row("whole video, against torch.compile", "video", "video:compiled"),
            Row("denoising, fast", f"denoise:2:{FAST_STEPS}:auto", baseline="denoise"),
            Row("denoising, both", f"denoise:1:{FAST_STEPS}:auto", baseline="denoise"),
        ],
    ],
    "training": [
        [Row("training step", "train_step", "train_step")],
        [Row("training step, eight-bit if it pays", "train_step:auto", "train_step")],
    ],
}
COMMANDS = {"commands": commands, "growth": growth}


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


def run(*command: object, cache: Path) -> Finished:
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache), "HF_HUB_OFFLINE": "1"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
        return Finished(output.read(), seconds, usage.ru_maxrss * 1024)


@dataclasses.dataclass
class Bench:
    folder: Path
    peer: str | None
    rounds: int
    # By (side, job): its seconds, and its process's peak bytes on the device, or else the host.
    times: dict[tuple[str, str], tuple[float, int]] = dataclasses.field(default_factory=dict)

    def worker(self, side: str, rounds: int, *jobs: str) -> Finished:
        python, module = sys.executable if side == "ours" else self.peer, f"benchmarks.speed.{side}"
        return run(python, "-m", module, self.folder, rounds, *jobs, cache=self.folder / "compiled")

    def compare(self, rows: list[Row]) -> None:
        for side in ("ours", "theirs")[: 2 if self.peer else 1]:
            wanted = dict.fromkeys(getattr(row, side) for row in rows)
            if jobs := [job for job in wanted if job and (side, job) not in self.times]:
                finished = self.worker(side, self.rounds, *jobs)
                report = json.loads(finished.output.splitlines()[-1])
                peak = report["device_bytes"] or finished.peak_bytes
                self.times |= {(side, job): (s, peak) for job, s in report["seconds"].items()}
        for row in rows:
            other = self.times.get(
                ("ours", row.baseline) if row.baseline else ("theirs", row.theirs)
            )
            show(row.label, self.times["ours", row.ours], other, self.difference(row))

    def difference(self, row: Row) -> str:
        files = [self.folder / f"Ours-{row.ours}.npy", self.folder / f"Theirs-{row.theirs}.npy"]
        if not all(file.exists() for file in files):
            return "against ours, exact" if row.baseline else ""
        error = relative_error(*map(np.load, files))
        if not error < TOLERANCES[str(np.load(self.folder / "given.npz")["dtype"])]:
            raise SystemExit(f"{row.label}: the outputs differ by {error:.1e}, so it is not timed.")
        return f"outputs differ by {error:.0e}"

    def time_commands(self, section: str) -> None:
        for label, arguments in COMMANDS[section](self.folder):
            command = (sys.executable, "-m", "uniaction_jax", *arguments)
            ours = run(*command, cache=self.folder / "compiled-by-commands")[1:]
            compared = self.peer and "1 step" in label
            theirs = self.worker("theirs", 0, "video:eager:1")[1:] if compared else None
            show(f"uniaction {label}", ours, theirs)


def show(label: str, ours: tuple, other: tuple | None, note: str = "") -> None:
    cells = [f"{seconds:8.3f} {peak / 1e9:6.2f}" for seconds, peak in filter(None, (ours, other))]
    ratio = f"{other[0] / ours[0]:6.2f}x" if other else ""
    print(f"{label:42}", *cells, ratio, note, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python with torch, diffusers, transformers and peft")
    parser.add_argument("--only", nargs="+", choices=[*SECTIONS, *COMMANDS])
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clip", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    options = parser.parse_args()
    sections = options.only or [*SECTIONS, *COMMANDS]
    if options.full:
        plans = [("full", clip, sections) for clip in FULL.clips]
    else:
        rest = [name for name in sections if name != "codecs"]
        plans = [("codecs", clip, ["codecs"]) for clip in CODEC_CLIPS if "codecs" in sections]
        plans += [("reduced", clip, rest) for clip in REDUCED.clips]
    if options.clip:
        plans = list({kind: (kind, options.clip, names) for kind, _, names in plans}.values())
    for kind, clip, names in (plan for plan in plans if plan[2]):
        print(f"\n{kind}, {' x '.join(map(str, clip))}, {STEPS} steps")
        print(f"{'':42} {'ours, s':>8} {'GB':>6} {'other, s':>8} {'GB':>6}")
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(Path(scratch), options.peer, options.rounds)
            writer = (sys.executable, "-m", "benchmarks.speed.checkpoint")
            run(*writer, scratch, kind, *clip, cache=bench.folder / "compiled")
            for name in names:
                if name in COMMANDS:
                    bench.time_commands(name)
                for rows in SECTIONS.get(name, []):
                    bench.compare(rows)


if __name__ == "__main__":
    main()
