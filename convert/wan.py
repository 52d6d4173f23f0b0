"""Where Wan's original files keep each parameter."""

from uniaction_jax.convert.names import Naming

DIT = Naming(
    renames=(
        (r"^blocks\.", "blocks.{}."),
        (r"\.cross_norm\.", ".norm3."),
        (r"\.up\.", ".0."),
        (r"\.down\.", ".2."),
        (r"^time_projection\.", "time_projection.1."),
        (r"^head_modulation", "head.modulation"),
        (r"^head_projection\.", "head.head."),
    ),
    reshapes=(
        (r"modulation$", lambda shape: (1, *shape)),
        (r"^patch_embedding\.weight", lambda shape: (shape[0], shape[1] // 4, 1, 2, 2)),
    ),
)

TEXT_ENCODER = Naming(
    renames=(
        (r"^blocks\.", "blocks.{}."),
        (r"^token_embedding$", "token_embedding.weight"),
        (r"\.position_bias$", ".pos_embedding.embedding.weight"),
        (r"\.attn_norm\.", ".norm1."),
        (r"\.ffn_norm\.", ".norm2."),
        (r"\.([qkvo])\.", r".attn.\1."),
        (r"\.gate\.", ".ffn.gate.0."),
        (r"\.up\.", ".ffn.fc1."),
        (r"\.down\.", ".ffn.fc2."),
    )
)

# What Diffusers kept of the original VAE: its norms' gammas, and these layers' names.
VAE_LAYERS = Naming(
    renames=(
        (r"(norm\d?)\.weight$", r"\1.gamma"),
        (r"\.attention\.qkv\.", ".attention.to_qkv."),
        (r"\.attention\.out\.", ".attention.proj."),
        (r"\.resample\.conv\.", ".resample.resample.1."),
    ),
    reshapes=(
        (r"attention\.norm\.", lambda shape: (*shape, 1, 1)),
        (r"(head\.norm|norm\d)\.", lambda shape: (*shape, 1, 1, 1)),
    ),
)

LEVELS = 4
BLOCKS = {"encoder": 2, "decoder": 3}  # residual blocks in a level, before its resampling


def level_renames(network: str, target: str) -> tuple[tuple[str, str], ...]:
    """Number each level's blocks and then its resampling: `{step}` within the level, or `{flat}`
    along the whole network."""
    steps = [*(f"blocks.{block}" for block in range(BLOCKS[network])), "resample"]
    return tuple(
        (
            rf"^{network}\.levels\.{level}\.{name}\.",
            target.format(level=level, step=step, flat=level * len(steps) + step),
        )
        for level in range(LEVELS)
        for step, name in enumerate(steps)
    )


def _vae(down: str, up: str) -> Naming:
    return VAE_LAYERS.then(
        (r"\.norm1\.", ".residual.0."),
        (r"\.conv1\.", ".residual.2."),
        (r"\.norm2\.", ".residual.3."),
        (r"\.conv2\.", ".residual.6."),
        (r"\.conv_in\.", ".conv1."),
        (r"\.middle\.before\.", ".middle.0."),
        (r"\.middle\.attention\.", ".middle.1."),
        (r"\.middle\.after\.", ".middle.2."),
        (r"\.head\.norm\.", ".head.0."),
        (r"\.head\.conv\.", ".head.2."),
        (r"^encoder\.to_latents\.", "conv1."),
        (r"^decoder\.from_latents\.", "conv2."),
        *level_renames("encoder", down),
        *level_renames("decoder", up),
    )


# By the side of the patch of pixels that the VAE folds into channels: 1 in Wan2.1, 2 in Wan2.2.
VAE = {
    1: _vae("encoder.downsamples.{flat}.", "decoder.upsamples.{flat}."),
    2: _vae(
        "encoder.downsamples.{level}.downsamples.{step}.",
        "decoder.upsamples.{level}.upsamples.{step}.",
    ),
}
