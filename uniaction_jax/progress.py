"""Progress bars on standard error, shown only on a terminal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_quiet = ContextVar("quiet", default=False)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield `items` under a progress bar."""
    # Imported here so that the sampler and the model import without Rich.
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    hidden = _quiet.get() or not console.is_terminal
    return rich.progress.track(items, description, total=total, console=console, disable=hidden)


@contextmanager
def quiet() -> Iterator[None]:
    """No bars in here, for short work that is repeated under a bar of its own."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)
