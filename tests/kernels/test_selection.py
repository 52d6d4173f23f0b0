import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import attention as benchmark
from kernels_pallas import SelfTest, choose_backend, flash, selection, self_test, tiles, tpu
from kernels_pallas.tiles import HopperTile, TpuTile
from tests.kernels.cases import full_size, pretend

H100, A100, TPU = ("NVIDIA H100 80GB HBM3", "gpu"), ("NVIDIA A100", "gpu"), ("TPU v6 lite", "tpu")


@pytest.fixture
def broken(monkeypatch):
    """The back ends that fail their self-test, on a pretend device that counts as attached."""
    names = set()
    monkeypatch.setattr(selection.device, "is_attached_accelerator", lambda: True)
    monkeypatch.setattr(
        selection,
        "self_test",
        lambda name, dtype: SelfTest(name, {}, "dq is off" if name in names else None),
    )
    return names


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        (("cpu", "cpu"), "bfloat16", "xla"),
        (TPU, "float32", "pallas_tpu"),
        (H100, "bfloat16", "pallas_gpu"),
        (H100, "float32", "xla"),
        (("NVIDIA GH200 480GB", "gpu"), "bfloat16", "pallas_gpu"),
        (A100, "bfloat16", "cudnn"),
        (("NVIDIA B200", "gpu"), "bfloat16", "cudnn"),
    ],
)
def test_auto_follows_the_device(device, dtype, expected):
    with pretend(*device):
        assert choose_backend("auto", dtype) == expected


def test_auto_warns_and_moves_on_but_a_named_back_end_is_never_swapped(broken):
    with pretend(*H100):
        for name, following in (("pallas_gpu", "cudnn"), ("cudnn", "xla")):
            broken.add(name)
            with pytest.warns(RuntimeWarning) as warned:
                assert choose_backend("auto", "bfloat16") == following
            assert f"{name} failed its self-test: dq is off" in str(warned[-1].message)
            with pytest.raises(ValueError, match="dq is off"):
                choose_backend(name, "bfloat16")


def test_a_failure_on_another_host_moves_this_one_too(broken, monkeypatch):
    monkeypatch.setattr(selection, "process_allgather", lambda mine: np.array([mine, False]))
    with pretend(*TPU), pytest.warns(RuntimeWarning, match="on another host"):
        assert choose_backend("auto", "bfloat16") == "xla"


@pytest.mark.parametrize(
    ("device", "name", "message"),
    [
        (A100, "pallas_tpu", "needs a TPU, and the device is NVIDIA A100"),
        (A100, "pallas_gpu", "needs a Hopper GPU"),
        (("cpu", "cpu"), "cudnn", "needs an NVIDIA GPU"),
        (TPU, "splash", "Use one of auto, xla"),
    ],
)
def test_a_back_end_for_another_device_is_refused(device, name, message):
    with pretend(*device), pytest.raises(ValueError, match=message):
        choose_backend(name, "bfloat16")


def test_the_self_test_passes_a_sound_kernel_under_any_mesh():
    with jax.set_mesh(jax.make_mesh((8,), ("x",))):
        result = self_test("pallas_tpu")
    assert result.failure is None and 0 < max(result.errors.values()) < 1e-2
    assert "passed" in str(result)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda x: x * jnp.nan, "dq is off by nan"), (lambda x: x.nothing, "AttributeError")],
)
def test_the_self_test_reports_a_wrong_or_failing_backward(fault, message, monkeypatch):
    def backward(q, keys, *_):
        return fault(q), *keys[:4]

    monkeypatch.setattr(tpu, "backward", backward)
    monkeypatch.setitem(flash._MODULES, message, "tpu")
    monkeypatch.setattr(flash, "BACKENDS", (message, "xla"))
    monkeypatch.setattr(selection, "_wrong_device", lambda name: None)
    assert message in self_test(message).failure


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5e", "TPU v5", "TPU v6e", "TPU7x"])
def test_every_tpu_has_tiles_that_fit(kind):
    with pretend(kind, "tpu"):
        assert tiles.tpu_tiles().fit()
        assert not tiles.tpu_tiles()._replace(forward=TpuTile(32768, 1024)).fit()


def test_saved_winners_apply_to_their_own_kind_of_device():
    default = tiles.hopper_tiles()
    tuned = default._replace(forward=HopperTile(192, 2))
    assert default.fit() and not default._replace(forward=HopperTile(128, 4)).fit()
    with pretend(*H100):
        tiles.save_tuned(tuned, "cudnn")
    with pretend(*TPU):
        tiles.save_tuned(tiles.tpu_tiles(), "pallas_tpu")
    with pretend(*H100):
        assert (tiles.hopper_tiles(), choose_backend("auto", "bfloat16")) == (tuned, "cudnn")
    with pretend("NVIDIA H200", "gpu"):
        assert (tiles.hopper_tiles(), choose_backend("auto", "bfloat16")) == (default, "pallas_gpu")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 2, "devices": {}}',
        json.dumps({"version": 1, "devices": {H100[0]: {"tiles": [[128, 2]]}}}),
        json.dumps({"version": 1, "devices": {H100[0]: {"tiles": [[256, 9]] * 3}}}),
    ],
)
def test_a_bad_file_of_tiles_is_named_with_its_mend(text, tuned_tiles_file):
    tuned_tiles_file.parent.mkdir()
    tuned_tiles_file.write_text(text)
    with pretend(*H100), pytest.raises(ValueError, match=r"tiles\.json cannot be used.*Delete"):
        choose_backend("auto", "bfloat16")


def test_tuning_saves_the_fastest_tiles(monkeypatch):
    def fewest_queries_win(programs, rounds=0):
        return {choice: np.sum(choice) if rounds else 1 for choice in programs}

    monkeypatch.setattr(benchmark, "seconds_each", fewest_queries_win)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    winner = TpuTile(128, 256)
    benchmark.tune("pallas_tpu", benchmark.Size(130, 3, heads=1), [winner, TpuTile(100, 1)])
    assert tiles.tpu_tiles() == (winner, winner)


def test_the_benchmark_checks_and_reports_both_passes(monkeypatch):
    monkeypatch.setattr("benchmarks.timing._SAMPLE_SECONDS", 1e-6)
    rows = benchmark.compare([benchmark.Size(40, 3, heads=1)])
    assert [(row["pass"], row["backend"]) for row in rows] == [
        (which, name) for which in ("forward", "backward") for name in ("xla", "peer")
    ]


def test_the_benchmark_s_tpu_peer_lowers():
    q = full_size()[0]
    with pretend(*TPU):
        gradient = jax.grad(lambda *qkv: benchmark.splash_attention(*qkv).sum(), (0, 1, 2))
        lowered = jax.jit(gradient).trace(q, q, q).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 2
