"""Local outputs that appear whole or not at all, and never replace a file unasked."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse now an output that could not be written after the long work."""
    path = Path(path).expanduser()
    if re.match(r"\w\w+:/", path.as_posix()):  # what pathlib makes of gs://bucket
        raise ValueError(f"{path} is not on a disk. Write this output to one, and then copy it.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass --overwrite.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write {path}: {folder}: {error.strerror}.") from error
    return path


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as staging:
        draft = Path(staging, path.name)
        yield draft
        if draft.is_dir() and path.is_dir():
            shutil.move(path, Path(staging, f"{path.name}.replaced"))
        draft.replace(path)
