"""Joining the hosts of a job, and agreeing among them."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def join_cluster(
    detect: bool, coordinator: str | None, num_processes: int | None, process_id: int | None
) -> None:
    """Connect to the other hosts, only if asked: detection may query a cloud's metadata server."""
    # JAX's preemption service would swallow SIGTERM, which must end a job or make it save.
    jax.config.update("jax_enable_preemption_service", False)
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if detect:
        jax.distributed.initialize(coordinator, num_processes, process_id)
    elif all(given):
        assert num_processes is not None and process_id is not None
        if not 0 <= process_id < num_processes:
            raise ValueError(f"--process-id must be from 0 to {num_processes - 1}.")
        jax.distributed.initialize(
            coordinator, num_processes, process_id, cluster_detection_method="deactivate"
        )
    elif any(given):
        raise ValueError(
            "Give --coordinator, --num-processes and --process-id together, or --distributed to "
            "take them from Slurm or Cloud TPU."
        )


def is_writer() -> bool:
    """Whether this is the one host that writes videos and logs."""
    return jax.process_index() == 0


def on_any_host(flags: bool | list[bool]) -> np.ndarray:
    """Which flags at least one host has set. Every host must call it."""
    if jax.process_count() == 1:
        return np.array(flags, bool)
    return multihost_utils.process_allgather(np.array(flags, bool)).any(axis=0)


def from_every_host(value: Any) -> list[Any]:
    """Each host's JSON-like value. It also waits for them all."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.array(len(text))).max()
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(text.tobytes()) for text in texts]


def check_shared(folder: Any) -> None:
    """Refuse a pathlib-like folder that is on each host's own disk. Every host must call it."""
    if jax.process_count() == 1:
        return
    probe = folder / from_every_host(f".probe-{uuid.uuid4().hex}")[0]
    with failing_together():
        if is_writer():
            folder.mkdir(parents=True, exist_ok=True)
            probe.write_bytes(b"shared")
    unseen = on_any_host(not probe.exists())
    with failing_together():
        if is_writer():
            probe.unlink()
    if unseen:
        raise OSError(f"Not every host sees {folder}. Use storage that they share.")


@contextmanager
def failing_together() -> Iterator[None]:
    """Around work that hosts do apart: if one fails, the others do too, instead of waiting."""
    try:
        yield
    except (ValueError, OSError) as error:
        from_every_host(str(error))
        raise
    for host, message in enumerate(from_every_host(None)):
        if message is not None:
            raise ValueError(f"On host {host}: {message}")
