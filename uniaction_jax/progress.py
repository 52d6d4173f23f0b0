"""Progress bars on standard error, shown only on a terminal."""

from collections.abc import Iterable


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield `items` under a progress bar."""
    # Imported here so that the sampler and the model import without Rich.
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    return rich.progress.track(
        items, description, total=total, console=console, disable=not console.is_terminal
    )
