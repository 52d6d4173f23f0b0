"""Checks and times biased attention against the device's best attention without a bias.

    python -m benchmarks.attention          # cuDNN on a GPU, splash on a TPU, jax.nn on a CPU
    python -m benchmarks.attention --tune   # first sweep the tile sizes, and save the winners

It needs no weights or network, and uses one device.
"""

import argparse
import resource
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from benchmarks.timing import seconds_each
from kernels_pallas import attention, device, hopper, tiles, tpu
from kernels_pallas.keys import Keys, pad
from kernels_pallas.selection import kernels_for, self_test
from kernels_pallas.tiles import HopperTile, HopperTiles, TpuTile, TpuTiles

WIDTH = 128
PASS_COSTS = {"forward": 1.0, "backward": 2.5}  # in forward passes: the usual count
_TOLERANCE = 2e-2


class Size(NamedTuple):
    tokens: int
    actions: int
    heads: int = 40

    def inputs(self) -> tuple[jax.Array, Keys, jax.Array]:
        """Random queries, keys and output gradient. The last action key is padding."""
        lengths = (self.tokens,) * 4 + (self.actions,) * 2
        q, d_out, *keys = (
            _normal(seed, (1, length, self.heads, WIDTH)) for seed, length in enumerate(lengths)
        )
        bias = jnp.linspace(2, 4, self.actions)[None].at[:, -1].set(-jnp.inf)
        return q, Keys._make([*keys, bias]), d_out

    def teraflop(self) -> float:
        """Of a forward pass. Action keys count for nobody, so the rates compare as the times do."""
        return 4e-12 * self.heads * self.tokens**2 * WIDTH


SIZES = (Size(32_760, 2), Size(32_760, 80), Size(32_760, 972), Size(75_600, 80))
CPU_SIZES = (Size(4_096, 80, heads=2),)
_HOPPER_SWEEP = [HopperTile(columns, stages) for columns in (64, 128, 192) for stages in (2, 3, 4)]
_TPU_SWEEP = [
    TpuTile(queries, keys) for queries in (1024, 2048, 3328, 4864) for keys in (1024, 2304)
]


def compare(sizes: Sequence[Size] = ()) -> list[dict[str, Any]]:
    """Prints and returns a row for each size, pass and back end. Wrong results are an error."""
    backends = _working_kernels() or ["xla"]
    peer_name, peer = _peer()
    print(f"Attention on {device.target().device_kind}, JAX {jax.__version__}; peer: {peer_name}")
    print("tokens actions pass     back end      error       ms  TFLOP/s  x peer")
    rows = []
    for size in sizes or (CPU_SIZES if device.is_cpu() else SIZES):
        q, keys, d_out = size.inputs()
        passes = {name: _passes(_ours(name, keys), (q, *keys[:4]), d_out) for name in backends}
        errors = {name: _check(name, passes[name], q, keys, d_out) for name in backends}
        passes["peer"] = _passes(peer, (q, keys.k, keys.v), d_out)
        for which, cost in PASS_COSTS.items():
            seconds = seconds_each({name: both[which] for name, both in passes.items()}, rounds=15)
            for name, taken in seconds.items():
                rate, ratio = cost * size.teraflop() / taken, seconds["peer"] / taken
                error = f"{errors[name]:.1e}" if name in errors else ""
                print(
                    f"{size.tokens:6} {size.actions:7} {which:8} {name:11} {error:>7} "
                    f"{taken * 1e3:8.1f} {rate:8.3g} {ratio:7.2f}",
                    flush=True,
                )
                rows.append(
                    {"size": size, "pass": which, "backend": name, "seconds": taken, "ratio": ratio}
                )
    return rows


def tune(backend: str, size: Size = SIZES[1], sweep: Sequence[Any] = ()) -> HopperTiles | TpuTiles:
    """Finds each kernel's fastest tile among those that fit, compile and agree, and saves them."""
    on_tpu = backend == "pallas_tpu"
    kernels: Any = tpu if on_tpu else hopper
    best: Any = tiles.tpu_tiles() if on_tpu else tiles.hopper_tiles()
    q, keys, d_out = size.inputs()
    saved = (q, keys, *jax.jit(kernels.forward)(q, keys), d_out)

    def program(kernel: str, choice: Any) -> Callable[[], Any]:
        if kernel == "forward":
            return partial(jax.jit(partial(kernels.forward, tiles=choice)), q, keys)
        return partial(jax.jit(partial(kernels.backward, tiles=choice)), *saved)

    for kernel in best._fields:
        choices = {best: program(kernel, best)}
        expected = choices[best]()
        for tile in sweep or (_TPU_SWEEP if on_tpu else _HOPPER_SWEEP):
            if (choice := best._replace(**{kernel: tile})) not in choices and choice.fit():
                try:
                    _require_close(candidate := program(kernel, choice), expected)
                    choices[choice] = candidate
                except Exception as error:  # each compiler has exceptions of its own
                    print(f"{kernel:15} {tile}: left out: {str(error)[:200]}")
        seconds = seconds_each(choices, rounds=3)
        for choice, taken in seconds.items():
            print(f"{kernel:15} {getattr(choice, kernel)}: {taken * 1e3:.2f} ms", flush=True)
        best = min(seconds, key=seconds.__getitem__)

    forwards = {backend: program("forward", best)}
    if "cudnn" in _working_kernels():
        forwards["cudnn"] = partial(attention, q, *keys, backend="cudnn")
    seconds = seconds_each(forwards)
    fastest = min(seconds, key=seconds.__getitem__)
    print(f"Saved {best}, with {fastest} as the default, in {tiles.save_tuned(best, fastest)}")
    jax.clear_caches()  # programs traced so far hold the old tiles
    return best


def peak_memory(size: Size) -> tuple[float, float]:
    """Gigabytes for both passes on a CPU: in arrays, and at the whole process's peak."""
    q, keys, d_out = size.inputs()

    def both_passes(arrays: Sequence[jax.Array], d_out: jax.Array) -> Any:
        out, pullback = jax.vjp(_ours("xla", keys), *arrays)
        return out, pullback(d_out)

    program = jax.jit(both_passes).lower((q, *keys[:4]), d_out).compile()
    jax.block_until_ready(program((q, *keys[:4]), d_out))
    use: Any = program.memory_analysis()
    arrays = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    return arrays / 1e9, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def splash_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Splash takes only whole blocks. It attends to the zeros that fill them, for timing's sake."""
    (_, n, heads, _), block = q.shape, 2048
    q, k, v = (pad(x[0].swapaxes(0, 1), 1, block) for x in (q * WIDTH**-0.5, k, v))
    blocks = splash.BlockSizes(
        block_q=1024,
        block_kv=block,
        block_kv_compute=512,
        block_q_dkv=512,
        block_kv_dkv=block,
        block_kv_dkv_compute=512,
        use_fused_bwd_kernel=True,
    )
    mask = splash.MultiHeadMask([splash.FullMask((q.shape[1],) * 2)] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    return kernel(q, k, v)[None, :, :n].swapaxes(1, 2)


def _normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    if device.is_cpu():  # JAX's generator would leave more memory in use than attention needs
        return jax.device_put(np.random.default_rng(seed).standard_normal(shape, np.float32))
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def _peer() -> tuple[str, Callable[..., jax.Array]]:
    peers: dict[str, Any] = {
        "gpu": ("cuDNN", partial(jax.nn.dot_product_attention, implementation="cudnn")),
        "tpu": ("splash attention", splash_attention),
        "cpu": ("jax.nn.dot_product_attention", jax.nn.dot_product_attention),
    }
    return peers[device.target().platform]


def _working_kernels() -> list[str]:
    results = [self_test(backend) for backend in kernels_for(jnp.bfloat16)]
    for result in results:
        print(result)
    return [result.backend for result in results if result.failure is None]


def _ours(backend: str, keys: Keys) -> Callable[..., jax.Array]:
    return partial(attention, extra_bias=keys.bias, backend=backend)


def _dense(bias: jax.Array, q: jax.Array, *keys: jax.Array) -> jax.Array:
    k, v, bias = Keys._make([*keys, bias]).biased_from(0)
    return jax.nn.dot_product_attention(q, k, v, bias[:, None, None])


def _passes(
    function: Callable[..., jax.Array], arrays: Sequence[jax.Array], d_out: jax.Array
) -> dict[str, Callable[[], Any]]:
    """A function's forward pass, and its backward pass alone, as programs to call."""
    _, pullback = jax.jit(partial(jax.vjp, function))(*arrays)
    return {
        "forward": partial(jax.jit(function), *arrays),
        "backward": partial(jax.jit(lambda pullback, d_out: pullback(d_out)), pullback, d_out),
    }


def _check(
    backend: str, passes: dict[str, Callable[[], Any]], q: jax.Array, keys: Keys, d_out: jax.Array
) -> float:
    """The worst error of the last head's output and gradients, against a float32 reference."""

    def last_head(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [x[:, :, -1:].astype(jnp.float32) for x in arrays]

    def results(passes: dict[str, Callable[[], Any]]) -> list[jax.Array]:
        return last_head([passes["forward"](), *passes["backward"]()])

    d_out, *arrays = last_head([d_out, q, *keys[:4]])
    reference = partial(_dense, keys.bias) if device.is_cpu() else _ours("xla", keys)
    expected = results(_passes(reference, arrays, d_out))
    return _require_close(partial(results, passes), expected, backend)


def _require_close(program: Callable[[], Any], expected: Any, name: str = "it") -> float:
    error = float(_worst_error(program(), expected))
    if not error < _TOLERANCE:
        raise ArithmeticError(f"The results are wrong: {name} is off by {error:.1e}.")
    return error


@jax.jit
def _worst_error(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    def norm(x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(x.astype(jnp.float32).ravel())

    return jnp.stack([norm(a - b) / norm(b) for a, b in zip(actual, expected, strict=True)]).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tune", action="store_true", help="sweep tile sizes and save the best")
    parser.add_argument("--memory", action="store_true", help="on a CPU, measure peak memory")
    options = parser.parse_args()
    if options.memory:
        if not device.is_cpu():
            parser.error("--memory measures the CPU version: set JAX_PLATFORMS=cpu")
        size = Size(32_760, 80, heads=2)
        arrays, process = peak_memory(size)
        print(f"{size}, both passes: {arrays:.2f} GB of arrays, {process:.2f} GB for the process")
        return
    if options.tune:
        tunable = [name for name in _working_kernels() if name.startswith("pallas")]
        if not tunable:
            parser.error("--tune needs a TPU or a Hopper GPU whose kernel passes its self-test")
        tune(tunable[0])
    compare()


if __name__ == "__main__":
    main()
