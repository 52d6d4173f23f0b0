"""PyTorch's side of codecs_speed.py: `codecs_peer.py FOLDER DEVICE DTYPE FRAMES`.

It does each job named on standard input as Diffusers' Wan pipeline does, and then answers.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from transformers import UMT5EncoderModel

TEXT_LENGTH = 512


@torch.inference_mode()
def serve(folder: Path, device: str, dtype: torch.dtype, frames: int) -> None:
    vae = AutoencoderKLWan.from_pretrained(folder / "vae").to(device, dtype)
    umt5 = UMT5EncoderModel.from_pretrained(folder / "text_encoder").to(device, dtype)
    given = {name: torch.from_numpy(array) for name, array in np.load(folder / "given.npz").items()}
    mean, std = (torch.tensor(vae.config[f"latents_{key}"]) for key in ("mean", "std"))

    def encode(video: torch.Tensor, grey_frames: int = 0) -> torch.Tensor:
        pixels = video.to(device).movedim(-1, 1).to(dtype) / 127.5 - 1
        pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, grey_frames))
        return (vae.encode(pixels).latent_dist.mode().movedim(1, -1).cpu() - mean) / std

    def decode() -> torch.Tensor:
        latents = (given["latents"] * std + mean).movedim(-1, 1).to(device, dtype)
        return ((vae.decode(latents).sample.movedim(1, -1) + 1) * 127.5).byte().cpu()

    def text() -> torch.Tensor:
        length = len(given["ids"])
        ids = torch.nn.functional.pad(given["ids"], (0, TEXT_LENGTH - length))[None].to(device)
        return umt5(ids, ids > 0).last_hidden_state[0, :length].float().cpu()

    jobs = {
        "text": text,
        "first frame": lambda: encode(given["video"][:, :1], frames - 1),
        "encode": lambda: encode(given["video"]),
        "decode": decode,
    }
    for line in sys.stdin:
        result = jobs[line.strip()]()
        if not (saved := folder / f"{line.strip()}.npy").exists():
            np.save(saved, result.numpy())
        print("done", flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], getattr(torch, sys.argv[3]), int(sys.argv[4]))
