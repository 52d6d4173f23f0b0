"""Time the Wan2.1 VAE and umT5 beside Diffusers, with the same random weights.

    python -m benchmarks.codecs_speed --peer /path/to/python-with-diffusers

The VAE has its real widths. On a CPU the clips are small and umT5 has one layer, in float32; on
an accelerator all is full size, in bfloat16. Without `--peer`, only ours is timed.
"""

import argparse
import contextlib
import functools
import math
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from benchmarks.timing import seconds_each
from uniaction_jax.checkpoints import Backbone
from uniaction_jax.checkpoints.layouts import diffusers
from uniaction_jax.checkpoints.parts import Part, parameter_shapes
from uniaction_jax.convert.tensors import Tensor
from uniaction_jax.model.text_encoder import TextEncoderConfig, encode_prompt
from uniaction_jax.model.vae import VaeConfig
from uniaction_jax.parallel import Layout

FRAMES, PROMPT_TOKENS, VOCABULARY = 81, 40, 1000


def random_part(config: Any, kernel_axis: int) -> Part:
    """Weights that keep activations near unit size, so that the outputs can be compared."""
    noise = np.random.default_rng(0).standard_normal(2**20 + 7, np.float32)

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        scale = 0.5 * math.prod(shape[kernel_axis:]) ** -0.5 if len(shape) > kernel_axis else 0.1

        def run(start: int, stop: int) -> np.ndarray:
            return np.resize(np.roll(noise, -start - hash(name)), stop - start) * scale + (
                "norm" in name
            )

        return Tensor(shape, noise.dtype, run)

    shapes = parameter_shapes(config)
    return Part(config, {name: tensor(name, shape) for name, shape in shapes.items()})


def our_jobs(backbone: Backbone, dtype: str, given: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    mesh = jax.sharding.get_mesh()
    codec, encoder = backbone.load_codec(mesh, dtype), backbone.load_text_encoder(mesh, dtype)
    return {
        "text": lambda: encode_prompt(encoder, given["ids"]),
        "first frame": lambda: codec.encode_first_frame(given["video"][:, 0], FRAMES),
        "encode": lambda: codec.encode(given["video"]),
        "decode": lambda: np.concatenate(list(codec.decode(given["latents"])), axis=1),
    }


def ask(peer: subprocess.Popen, job: str) -> None:
    print(job, file=peer.stdin, flush=True)
    if peer.stdout is None or peer.stdout.readline() != "done\n":
        raise SystemExit("The peer stopped. It needs torch, diffusers and transformers.")


def main() -> None:
    small = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python that has torch, diffusers and transformers")
    parser.add_argument(
        "--size",
        type=int,
        nargs=3,
        default=(9, 64, 96) if small else (81, 480, 832),
        metavar=("FRAMES", "HEIGHT", "WIDTH"),
        help=f"the first frame's clip always has {FRAMES} frames",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", default=["text", "first frame", "encode", "decode"])
    options = parser.parse_args()
    (frames, height, width), dtype = options.size, "float32" if small else "bfloat16"
    umt5 = TextEncoderConfig(VOCABULARY, 4096, 4096, 10240, 64, 1 if small else 24, 32)
    parts = {
        "codec": random_part(VaeConfig(96, 96, 16, 1), 1),
        "text_encoder": random_part(umt5, 2),
    }
    backbone, rng = Backbone(parts, None), np.random.default_rng(0)
    given: dict[str, Any] = {
        "ids": rng.integers(1, VOCABULARY, PROMPT_TOKENS),
        "video": rng.integers(0, 256, (1, frames, height, width, 3), np.uint8),
        "latents": rng.standard_normal(
            (1, frames // 4 + 1, height // 8, width // 8, 16), np.float32
        ),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(Layout().mesh()))
        jobs = our_jobs(backbone, dtype, given)
        if options.peer:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            diffusers.write(epath.Path(folder), backbone)
            np.savez(folder / "given.npz", **given)
            script, device = Path(__file__).with_name("codecs_peer.py"), "cpu" if small else "cuda"
            command = [options.peer, script, folder, device, dtype, str(FRAMES)]
            pipe = subprocess.PIPE
            peer = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            )
        print(f"{jax.devices()[0].device_kind}, {dtype}, {frames} x {height} x {width}")
        for name in options.jobs:
            if not options.peer:
                print(f"{name:12} {seconds_each({0: jobs[name]}, options.rounds)[0]:7.2f} s")
                continue
            sides = {"ours": jobs[name], "theirs": functools.partial(ask, peer, name)}
            ours, theirs = seconds_each(sides, options.rounds).values()
            reference = np.load(folder / f"{name}.npy").astype(np.float64)
            error = np.linalg.norm(jobs[name]() - reference) / np.linalg.norm(reference)
            print(
                f"{name:12} {ours:7.2f} s, Diffusers {theirs:7.2f} s: {theirs / ours:.2f}x; "
                f"outputs differ by {error:.1e}"
            )


if __name__ == "__main__":
    main()
