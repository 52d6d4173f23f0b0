"""A dataset's many files, on a disk or in a bucket."""

import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from etils import epath

from uniaction_jax.convert.files import is_local
from uniaction_jax.convert.tensors import read_ahead
from uniaction_jax.tables import refuse_rows

THREADS = 16  # a bucket answers slowly, but many requests at once


def size_and_time(path: str) -> tuple[int, int]:
    """(-1, -1) for a missing file. epath alone is slow here, and rounds times to seconds."""
    try:
        if is_local(path):
            local = os.stat(path)  # noqa: PTH116
            return local.st_size, local.st_mtime_ns
        remote = epath.Path(path).stat()
        return remote.length, remote.mtime
    except (FileNotFoundError, NotADirectoryError):
        return -1, -1


def digest(*parts: object) -> str:
    """A name for some bytes, or for values that print in full."""
    summary = hashlib.sha256()
    for part in parts:
        summary.update(part if isinstance(part, bytes) else repr(part).encode())
    return summary.hexdigest()[:20]


def file_digest(path: epath.Path) -> str:
    with path.open("rb") as file:
        return digest(*map(digest, iter(functools.partial(file.read, 2**24), b"")))


def in_threads[A, B](
    function: Callable[[A], B], items: Iterable[A], group: int = 1, threads: int = THREADS
) -> Iterator[B]:
    """`map`, working a little ahead. Items go to the threads in groups, for when each is quick."""
    jobs: Iterator[Callable[[], list[B]]] = (
        functools.partial(list, map(function, some)) for some in itertools.batched(items, group)
    )
    return itertools.chain.from_iterable(read_ahead(jobs, threads))


def refuse_bad_samples(problems: Sequence[str], mend: str) -> None:
    refuse_rows(problems, f"{len(problems):,} of the samples cannot be used. {mend}")
