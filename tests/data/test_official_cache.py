import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.goldens import I2V, TI2V
from uniaction_jax import data
from uniaction_jax.actions import FAMILIES
from uniaction_jax.checkpoints import open_backbone

RNG = np.random.default_rng(0)
LATENTS, Y = (RNG.normal(size=(1, c, 3, 2, 4)).astype(ml_dtypes.bfloat16) for c in (16, 20))
HAND = RNG.random((9, 24), np.float32)


def tokens(ids, times):
    uv = np.full((len(ids), 2), 0.25, np.float32)
    named = {"id": np.array(ids), "time": np.array(times, np.float32), "uv": uv}
    return {f"action_token_{name}": array for name, array in named.items()}


ACTIONS = {
    "hand": {"action": HAND, "action_point_time_mask": np.arange(108).reshape(9, 12) == 31},
    "force_balls": tokens([0, 3], [0, 0]),
    "robot": tokens([11], [8]),
    "camera": tokens([6, 7], [0.5, 7.5]),
}


@pytest.fixture
def manifest(tmp_path):
    for name, action in ACTIONS.items():
        folder = tmp_path / name
        folder.mkdir()
        visual = {"precomputed_input_latents": LATENTS, "precomputed_y": Y}
        files, split = {"sample": visual | action}, name == "robot"
        if split:
            files = {"sample": action, "visual": visual}
        for key, rows in (("context", 5), ("empty", 1)):
            context = np.tile(np.arange(512)[:, None] < rows, (1, 1, 48))
            files[key] = {"context": context.astype(ml_dtypes.bfloat16)}
        record = {"source_index": 0, "fields": {"semantic_task": name.partition("_")[0]}}
        for key, tensors in files.items():
            save_file(tensors, folder / key)
            record |= {key: key, f"{key}_size": (folder / key).stat().st_size}
        index = {
            "format": f"uniaction-{'split-' * split}training-cache",
            "config": {"height": 16, "width": 32, "num_frames": 9, "fps": 16},
            "records": [record],
        }
        (folder / "index.json").write_text(json.dumps(index))
    fields = {
        "schema": "uniaction-training-caches",
        "caches": [{"name": name, "path": name} for name in ACTIONS],
        "empty_prompt_context": "hand/empty",
    }
    (tmp_path / "training.json").write_text(json.dumps(fields))
    return tmp_path / "training.json"


def test_the_official_cache_gives_batches(manifest):
    cache = data.open_cache(manifest, open_backbone(I2V))
    batch = next(data.batches(cache, FAMILIES, batch_size=4, seed=0))
    order, elements = batch.sample_ids.argsort(), batch.elements
    identities = [elements.identity[row, elements.valid[row]].tolist() for row in order]
    assert identities == [[18 + 7], [0, 1], [34 + 11], [2 + 6, 2 + 7]]
    np.testing.assert_array_equal(elements.position[order[0], 0], [2, *HAND[2, 14:16]])
    for row in range(4):
        np.testing.assert_array_equal(batch.latents[row], np.moveaxis(LATENTS[0], 0, -1))
        np.testing.assert_array_equal(batch.first_frame.latents[row], np.moveaxis(Y[0, 4:], 0, -1))
    assert (batch.text.length.tolist(), len(cache.empty_text)) == ([5] * 4, 1)


def test_another_backbone_and_damaged_files_are_refused(manifest):
    with pytest.raises(ValueError, match=r"made for Wan2\.2-I2V-A14B"):
        data.open_cache(manifest, open_backbone(TI2V))
    (manifest.parent / "robot/visual").write_bytes(b"cut")
    (manifest.parent / "camera/context").unlink()
    with pytest.raises(ValueError, match=r"(?s)2 of the samples.*robot/visual.*camera/context"):
        data.open_cache(manifest.parent, open_backbone(I2V))
