"""The published networks' sizes, for plans and benchmarks. Loading reads a checkpoint's own."""

from uniaction_jax.model.config import DiTConfig
from uniaction_jax.model.text_encoder import TextEncoderConfig
from uniaction_jax.model.vae import VaeConfig

A14B = DiTConfig(5120, 13824, heads=40, layers=40, in_channels=36, out_channels=16)
TI2V_5B = DiTConfig(3072, 14336, heads=24, layers=30, in_channels=48, out_channels=48)
WAN21_VAE = VaeConfig(encoder_width=96, decoder_width=96, channels=16, patch=1)
WAN22_VAE = VaeConfig(encoder_width=160, decoder_width=256, channels=48, patch=2)
UMT5_XXL = TextEncoderConfig(256384, 4096, 4096, 10240, heads=64, layers=24, buckets=32)
