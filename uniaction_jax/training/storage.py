"""Small files of a run, which may be in a bucket: no append, lock or rename is needed there."""

from pathlib import Path

from etils import epath

from uniaction_jax.convert.files import is_local
from uniaction_jax.outputs import whole_or_nothing


def write_whole(path: epath.Path, content: bytes) -> None:
    """A reader sees the old content or the new. In a bucket, a plain write is like that."""
    if is_local(path):
        with whole_or_nothing(Path(path)) as draft:
            draft.write_bytes(content)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read_if_there(path: epath.Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
