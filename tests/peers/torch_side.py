"""Run by test_diffusers.py in an environment that has PyTorch: `torch_side.py FOLDER`.

It loads our exports in FOLDER with the real libraries, and leaves there what they compute and save.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler, WanImageToVideoPipeline
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file

FOLDER = Path(sys.argv[1])
GIVEN = np.load(FOLDER / "given.npz")
results = {}


def given(name):
    return torch.from_numpy(GIVEN[name])


def open_pipeline(name):
    return WanImageToVideoPipeline.from_pretrained(FOLDER / name, dtype=torch.float32)


def forward(transformer, name):
    inputs = (given(f"{name}/{part}") for part in ("x", "timestep", "context"))
    return transformer(*inputs).sample[0]


def networks(name, pipe):
    vae = pipe.vae
    mean, std = (
        torch.tensor(vae.config[f"latents_{key}"]).view(-1, 1, 1, 1) for key in ("mean", "std")
    )
    results[f"{name}/dit"] = forward(pipe.transformer, name)
    latents = vae.encode(given(f"{name}/video")).latent_dist.mode()
    results[f"{name}/latents"] = (latents[0] - mean) / std
    results[f"{name}/decoded"] = vae.decode(given(f"{name}/latents") * std + mean).sample[0]
    results[f"{name}/text"] = pipe.text_encoder(given("ids")).last_hidden_state[0]
    pipe.save_pretrained(FOLDER / f"{name}-saved", max_shard_size="1MB")


def generation(pipe):
    """Diffusers spaces its sigmas a little differently, so it is given those of Wan's authors."""
    steps = int(GIVEN["steps"])
    sigmas = np.linspace(0.999, 0, steps + 1)[:-1]
    assert isinstance(pipe.scheduler, UniPCMultistepScheduler)
    set_timesteps = pipe.scheduler.set_timesteps
    pipe.scheduler.set_timesteps = lambda *_, **__: set_timesteps(sigmas=sigmas.copy())
    image = Image.fromarray(GIVEN["image"])
    latents = []

    def keep(pipe, index, timestep, tensors):
        latents.append(tensors["latents"])
        return {}

    frames = pipe(
        image,
        str(GIVEN["prompt"]),
        str(GIVEN["negative"]),
        height=image.height,
        width=image.width,
        num_frames=int(GIVEN["frames"]),
        num_inference_steps=steps,
        guidance_scale=3.5,
        latents=given("noise"),
        callback_on_step_end=keep,
    ).frames[0]
    results["generation/latents"], results["generation/frames"] = latents[-1][0], frames


def loras(pipe):
    pipe.load_lora_weights(FOLDER / "lora")
    results["lora/ours"] = forward(pipe.transformer, "i2v")
    pipe.unload_lora_weights()

    torch.manual_seed(0)
    targets = ["to_q", "to_out.0", "net.0.proj", "proj_out"]
    config = LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=targets,
        rank_pattern={"to_q": 2},
        alpha_pattern={"to_out.0": 7},
        init_lora_weights=False,
    )
    model = get_peft_model(pipe.transformer, config)
    results["lora/theirs"] = forward(model, "i2v")
    model.save_pretrained(FOLDER / "peft")
    state = load_file(FOLDER / "peft" / "adapter_model.safetensors")
    pipe.save_lora_weights(
        FOLDER / "diffusers-lora",
        {name.removeprefix("base_model.model."): value for name, value in state.items()},
        transformer_lora_adapter_metadata=config.to_dict(),
    )


def pth_files():
    for path in (FOLDER / "pytorch").glob("*.pth"):
        torch.save(torch.load(path, weights_only=True), FOLDER / path.name)


with torch.no_grad():
    networks("ti2v", open_pipeline("ti2v"))
    i2v = open_pipeline("i2v")
    networks("i2v", i2v)
    generation(i2v)
    loras(i2v)
    pth_files()
np.savez(FOLDER / "results.npz", **{name: np.asarray(value) for name, value in results.items()})
