"""Where Diffusers and Transformers keep each parameter."""

from uniaction_jax.convert import wan
from uniaction_jax.convert.names import Naming

DIT = Naming(
    renames=(
        (r"^blocks\.", "blocks.{}."),
        (r"(^head_)?modulation$", "scale_shift_table"),
        (r"_attn\.([qkv])\.", r"_attn.to_\1."),
        (r"_attn\.o\.", "_attn.to_out.0."),
        (r"\.self_attn\.", ".attn1."),
        (r"\.cross_attn\.", ".attn2."),
        (r"\.cross_norm\.", ".norm2."),
        (r"\.ffn\.up\.", ".ffn.net.0.proj."),
        (r"\.ffn\.down\.", ".ffn.net.2."),
        (r"^(text|time)_embedding\.up\.", r"condition_embedder.\1_embedder.linear_1."),
        (r"^(text|time)_embedding\.down\.", r"condition_embedder.\1_embedder.linear_2."),
        (r"^time_projection\.", "condition_embedder.time_proj."),
        (r"^head_projection\.", "proj_out."),
    ),
    reshapes=wan.DIT.reshapes,
)

TEXT_ENCODER = Naming(
    renames=(
        (r"^token_embedding$", "shared.weight"),
        (r"^norm\.", "encoder.final_layer_norm."),
        (r"^blocks\.", "encoder.block.{}."),
        (r"\.position_bias$", ".layer.0.SelfAttention.relative_attention_bias.weight"),
        (r"\.attn_norm\.", ".layer.0.layer_norm."),
        (r"\.ffn_norm\.", ".layer.1.layer_norm."),
        (r"\.([qkvo])\.", r".layer.0.SelfAttention.\1."),
        (r"\.gate\.", ".layer.1.DenseReluDense.wi_0."),
        (r"\.up\.", ".layer.1.DenseReluDense.wi_1."),
        (r"\.down\.", ".layer.1.DenseReluDense.wo."),
    )
)
TIED_EMBEDDING = "encoder.embed_tokens.weight"  # a second name of shared.weight

_VAE = wan.VAE_LAYERS.then(
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"\.middle\.before\.", ".mid_block.resnets.0."),
    (r"\.middle\.attention\.", ".mid_block.attentions.0."),
    (r"\.middle\.after\.", ".mid_block.resnets.1."),
    (r"\.head\.norm\.", ".norm_out."),
    (r"\.head\.conv\.", ".conv_out."),
    (r"^encoder\.to_latents\.", "quant_conv."),
    (r"^decoder\.from_latents\.", "post_quant_conv."),
    (r"^decoder\.levels\.(\d)\.blocks\.", r"decoder.up_blocks.\1.resnets."),
)
VAE = {
    1: _VAE.then(
        *wan.level_renames("encoder", "encoder.down_blocks.{flat}."),
        (r"^decoder\.levels\.(\d)\.resample\.", r"decoder.up_blocks.\1.upsamplers.0."),
    ),
    2: _VAE.then(
        (r"^encoder\.levels\.(\d)\.blocks\.", r"encoder.down_blocks.\1.resnets."),
        (r"^encoder\.levels\.(\d)\.resample\.", r"encoder.down_blocks.\1.downsampler."),
        (r"^decoder\.levels\.(\d)\.resample\.", r"decoder.up_blocks.\1.upsampler."),
    ),
}

# Stage 1, as the LoRA that `load_lora_weights` reads.
LORA = Naming(renames=(("^", "blocks."), *DIT.renames)).then(
    (r"\.a$", ".lora_A.weight"), (r"\.b$", ".lora_B.weight"), ("^", "transformer.")
)
