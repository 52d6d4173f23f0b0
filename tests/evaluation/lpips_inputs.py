"""Seeded stand-ins for LPIPS's weight files, and frames to compare."""

import numpy as np

LAYERS = {0: (64, 3, 11), 3: (192, 64, 5), 6: (384, 192, 3), 8: (256, 384, 3), 10: (256, 256, 3)}


def random_weights():
    rng, alexnet, heads = np.random.RandomState(0), {}, {}
    for number, (layer, (outputs, inputs, side)) in enumerate(LAYERS.items()):
        kernel = rng.randn(outputs, inputs, side, side) * np.sqrt(2 / inputs) / side
        alexnet[f"features.{layer}.weight"] = np.float32(kernel)
        alexnet[f"features.{layer}.bias"] = np.float32(0.1 * rng.randn(outputs))
        heads[f"lin{number}.model.1.weight"] = np.float32(rng.rand(1, outputs, 1, 1))
    return {"alexnet-owt-7be5be79.pth": alexnet, "alex.pth": heads}


def frame_pair():
    rng = np.random.RandomState(1)
    video = rng.randint(0, 256, (3, 8, 12, 3)).repeat(6, axis=1).repeat(7, axis=2)
    noisy = np.clip(video + rng.randint(-40, 40, video.shape), 0, 255)
    return video.astype(np.uint8), noisy.astype(np.uint8)
