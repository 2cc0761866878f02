"""The logger, progress bars and text formatting. Standard output is reserved for results."""

import logging
from collections.abc import Iterable

from rich.console import Console

# Markup is disabled because messages contain file names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
logger = logging.getLogger("person_search")


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Return `items`, with a progress bar if standard error is a terminal."""
    if not console.is_terminal:
        return items
    from rich.progress import track  # slow to import

    return track(items, description, total=total, console=console, transient=True)


def format_box(box: Iterable[float]) -> str:
    """Format a box as X1,Y1,X2,Y2, which `--box` accepts."""
    return ",".join(f"{coordinate:.0f}" for coordinate in box)


def format_timestamp(seconds: float) -> str:
    """Format a video time as H:MM:SS.S."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its regular noun, such as "1 file" or "2 files"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a file name cannot send commands to the terminal."""
    return text if text.isprintable() else ascii(text)
