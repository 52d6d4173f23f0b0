"""Diffusers' side of each job, for a Python that has torch, diffusers, transformers and peft.

Diffusers has no action tokens, so its passes do less work than ours.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline
from peft import LoraConfig
from PIL import Image

from benchmarks.speed.worker import FIRST_FRAME_CLIP, PROMPT, STEPS, Job, serve

TEXT_LENGTH, TIMESTEP = 512, 637.0
LORA_TARGETS = r".*\.(attn1\.to_(q|k|v|out\.0)|ffn\.net\.(0\.proj|2))"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Theirs:
    def __init__(self, folder: Path, given: dict[str, np.ndarray]) -> None:
        self.given, self.dtype = given, getattr(torch, str(given["dtype"]))
        self.pipe = WanImageToVideoPipeline.from_pretrained(folder / "wan", dtype=self.dtype)
        self.pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
        self.pipe.to(DEVICE).set_progress_bar_config(disable=True)
        if DEVICE == "cuda":
            self.pipe.transformer.set_attention_backend("_native_cudnn")
        statistics = (self.pipe.vae.config[f"latents_{key}"] for key in ("mean", "std"))
        self.mean, self.std = map(torch.tensor, statistics)
        torch.set_grad_enabled(False)

    def tensor(self, name: str) -> torch.Tensor:
        return torch.from_numpy(self.given[name])

    def text(self) -> Job:
        length = len(self.given["ids"])
        ids = torch.nn.functional.pad(self.tensor("ids"), (0, TEXT_LENGTH - length))[None].to(
            DEVICE
        )
        return lambda: _host(self.pipe.text_encoder(ids, ids > 0).last_hidden_state[0, :length])

    def first_frame(self) -> Job:
        return functools.partial(self._encode, self.tensor("video")[:, :1], FIRST_FRAME_CLIP - 1)

    def encode(self) -> Job:
        return functools.partial(self._encode, self.tensor("video"), 0)

    def decode(self) -> Job:
        def job() -> np.ndarray:
            latents = self._channels_first(self.tensor("latents") * self.std + self.mean)
            pixels = self.pipe.vae.decode(latents).sample.movedim(1, -1)
            return ((pixels + 1) * 127.5).byte().cpu().numpy()

        return job

    def dit_pass(self, mode: str = "eager") -> Job:
        inputs = self._transformer_inputs(mode)
        return lambda: _host(self.pipe.transformer(*inputs).sample.movedim(1, -1))

    def video(self, mode: str = "eager", steps: str = str(STEPS)) -> Job:
        self._transformer_inputs(mode)
        _, frames, height, width, _ = self.given["video"].shape
        image = Image.fromarray(self.given["video"][0, 0])

        def job() -> None:
            size = {"height": height, "width": width, "num_frames": frames}
            self.pipe(image, PROMPT, "", **size, num_inference_steps=int(steps), guidance_scale=2.0)

        return job

    def train_step(self) -> Job:
        """A LoRA on the projections of stage 2, with each block recomputed."""
        self.pipe.text_encoder = None
        model, rank = self.pipe.transformer.requires_grad_(False), int(self.given["rank"])
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=LORA_TARGETS))
        model.train().enable_gradient_checkpointing()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trained, 7.5e-5, fused=True)
        inputs, target = (
            self._transformer_inputs("eager"),
            self._channels_first(self.tensor("latents")),
        )

        @torch.enable_grad()
        def job() -> None:
            (model(*inputs).sample.float() - target).square().mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            assert norm.isfinite()

        return job

    def device_bytes(self) -> Any:
        return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None

    def _channels_first(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(-1, 1).contiguous().to(DEVICE, self.dtype)

    def _encode(self, video: torch.Tensor, grey_frames: int) -> np.ndarray:
        pixels = self._channels_first(video) / 127.5 - 1
        pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, grey_frames))
        latents = self.pipe.vae.encode(pixels).latent_dist.mode().movedim(1, -1).cpu()
        return _host((latents - self.mean) / self.std)

    def _transformer_inputs(self, mode: str) -> tuple[torch.Tensor, ...]:
        if mode == "compiled":
            self.pipe.transformer.compile_repeated_blocks(fullgraph=True)
        latents, text = self.tensor("latents"), self.tensor("text")
        mask = torch.zeros_like(latents[..., :4])
        mask[:, 0] = 1
        text = torch.nn.functional.pad(text, (0, 0, 0, TEXT_LENGTH - len(text)))[None]
        x = self._channels_first(torch.cat([latents, mask, latents], dim=-1))
        return x, torch.tensor([TIMESTEP], device=DEVICE), text.to(DEVICE, self.dtype)


def _host(x: torch.Tensor) -> np.ndarray:
    return x.float().cpu().numpy()


if __name__ == "__main__":
    serve(Theirs)
