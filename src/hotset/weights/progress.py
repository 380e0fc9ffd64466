"""The progress bar of a download or a conversion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hotset.host.terminal import escaped_line, progress_stream


@contextmanager
def progress_bar(title: str, total: int, *, shown: bool, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Shows a bar of `total` bytes, and gives a function that advances it by so many."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(file=progress_stream(), quiet=not shown)
    with progress.Progress(
        *columns, console=console, disable=not shown, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        console.show_cursor()  # which would stay hidden if a signal ended the process
        task = bar.add_task(escaped_line(title), total=total, completed=done)
        yield lambda size: bar.advance(task, size)
