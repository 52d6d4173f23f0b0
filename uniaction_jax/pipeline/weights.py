"""The networks on the mesh. Each loads when it is first needed, and only what fits is kept."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from uniaction_jax.checkpoints import Backbone, Merge, Release
from uniaction_jax.checkpoints.backbone import Expert
from uniaction_jax.estimates.cost import Cost, bytes_a_device
from uniaction_jax.estimates.hardware import Hardware
from uniaction_jax.media.images import Picture
from uniaction_jax.model.adapter import Adapter
from uniaction_jax.model.codec import Codec
from uniaction_jax.model.config import Clip
from uniaction_jax.model.dit import DiT
from uniaction_jax.model.first_frame import FirstFrame
from uniaction_jax.model.layers import outline
from uniaction_jax.model.quantize import quantize
from uniaction_jax.model.text_encoder import TextEncoder, encode_prompt
from uniaction_jax.tokenizer import Tokenizer

# How many encodings are remembered: about 1 MB a prompt and 8 MB an image at full size.
PROMPTS_KEPT, IMAGES_KEPT = 512, 16
DECODING_SHARE = 0.1  # of a device's memory, left free for the codec


class Weights:
    def __init__(
        self,
        backbone: Backbone,
        release: Release | None,
        loras: Mapping[Expert, Sequence[Merge]],
        cost: Cost,
        dtype: jnp.dtype,
        quantized: str | None,
    ) -> None:
        self.backbone, self.release = backbone, release
        self.loras = loras
        self.cost, self.dtype, self.quantized = cost, dtype, quantized
        self.mesh: Mesh = cost.layout.mesh()
        self._dits: dict[Expert, DiT] = {}
        self._prompt = functools.lru_cache(PROMPTS_KEPT)(self._encode_prompt)
        self._first_frame = functools.lru_cache(IMAGES_KEPT)(self._encode_first_frame)
        # With no action, a first step depends only on the image, size, prompt and seed.
        self.first_velocity: Callable[..., list] = functools.lru_cache(IMAGES_KEPT)(lambda *_: [])

    @functools.cached_property
    def codec(self) -> Codec:
        return self.backbone.load_codec(self.mesh, self.dtype)

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        return self.release.load_adapter(self.mesh, self.dtype) if self.release else None

    @functools.cached_property
    def text_encoder(self) -> TextEncoder:
        return self.backbone.load_text_encoder(self.mesh, self.dtype)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.backbone.tokenizer_file, self.backbone.dit_config.text_length)

    def dit(self, expert: Expert = "high") -> DiT:
        if expert not in self._dits:
            if self._spare_memory < self.cost.weights:
                self._dits.clear()
            dit = self.backbone.load_dit(self.mesh, self.dtype, self.loras[expert], expert)
            with jax.set_mesh(self.mesh):
                self._dits[expert] = quantize(dit, self.quantized)
        return self._dits[expert]

    def prompts(self, prompts: Iterable[str]) -> dict[str, Float[np.ndarray, "_ text_width"]]:
        """Encode them together, so that a text encoder that cannot stay is loaded just once."""
        states = {prompt: self._prompt(prompt) for prompt in prompts}
        if self._spare_memory < 0:
            vars(self).pop("text_encoder", None)
        return states

    def first_frame(self, image: Picture, clip: Clip) -> Float[np.ndarray, "f h w c"]:
        return self._first_frame(image.tobytes(), clip)

    @functools.cached_property
    def _spare_memory(self) -> float:
        """Bytes a device has left while it samples with the text encoder still loaded."""
        encoder = outline(TextEncoder, self.backbone.text_config, self.dtype)
        used = self.cost.memory + bytes_a_device(encoder, self.cost.layout)
        return Hardware.present().device.memory * (1 - DECODING_SHARE) - used

    def _encode_prompt(self, prompt: str) -> Float[np.ndarray, "_ text_width"]:
        ids = self.tokenizer(prompt)
        encoder = self.text_encoder
        with jax.set_mesh(self.mesh):
            return encode_prompt(encoder, ids)

    def _encode_first_frame(self, pixels: bytes, clip: Clip) -> Float[np.ndarray, "f h w c"]:
        image = np.frombuffer(pixels, np.uint8).reshape(1, clip.height, clip.width, 3)
        frames, codec = FirstFrame.frames_to_encode(self.backbone.dit_config, clip), self.codec
        with jax.set_mesh(self.mesh):
            return codec.encode_first_frame(image, frames)[0]
