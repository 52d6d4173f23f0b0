"""The backbone that toy training starts from: a random DiT and text encoder, and a fitted codec."""

import json
import re
import tempfile
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

from uniaction_jax import checkpoints
from uniaction_jax.model.config import DiTConfig
from uniaction_jax.model.dit import DiT
from uniaction_jax.model.text_encoder import TextEncoder, TextEncoderConfig
from uniaction_jax.model.toy_codec import RGB, ToyCodec
from uniaction_jax.parallel import Layout, initialise
from uniaction_jax.toy.dataset import CAPTIONS
from uniaction_jax.toy.scenes import FPS, PROMPTS

END, UNKNOWN = "</s>", "<unk>"
WORDS = [END, UNKNOWN, *sorted(set(re.findall(r"\w+", " ".join(PROMPTS).lower())))]
WORDS += CAPTIONS.values()
TEXT = TextEncoderConfig(
    len(WORDS), width=16, attention_width=16, ffn_width=32, heads=2, layers=1, buckets=8
)
DIT = DiTConfig(
    width=64,
    ffn_width=192,
    heads=2,
    layers=4,
    in_channels=RGB,
    out_channels=RGB,
    text_width=TEXT.width,
    text_length=16,
    time_features=32,
)


def write_blank(folder: Path, codec: ToyCodec) -> None:
    def build() -> tuple[DiT, TextEncoder]:
        rngs = nnx.Rngs(0)
        return DiT(DIT, jnp.float32, rngs), TextEncoder(TEXT, jnp.float32, rngs)

    dit, text_encoder = initialise(build, Layout().mesh())
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = Path(scratch, "tokenizer.json")
        tokenizer.write_text(json.dumps(_tokenizer()))
        checkpoints.save_backbone(folder, dit, codec, text_encoder, tokenizer, fps=FPS)


def _tokenizer() -> dict[str, object]:
    """A token for each word of the scenes' prompts, and one for any other word."""
    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {"SpecialToken": {"id": END, "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end],
            "pair": [text, second, end],
            "special_tokens": {END: {"id": END, "ids": [0], "tokens": [END]}},
        },
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(WORDS)},
            "unk_token": UNKNOWN,
        },
    }
