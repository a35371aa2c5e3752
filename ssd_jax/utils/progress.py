"""A progress bar on standard error, which shows only in a terminal or a notebook."""

from collections.abc import Callable

from rich import progress
from rich.console import Console


def progress_bar(
    is_wanted: bool = True, clock: Callable[[], float] | None = None
) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left  {task.description}", markup=False),
        console=console,
        disable=not (is_wanted and (console.is_terminal or console.is_jupyter)),
        get_time=clock,
        transient=not console.is_jupyter,
        redirect_stdout=False,
        speed_estimate_period=300,
    )


def spinner(text: str, is_wanted: bool = True) -> progress.Progress:
    """Shows that work of an unknown length is going on, and for how long."""
    console, columns = (
        Console(stderr=True),
        (progress.SpinnerColumn(), progress.TimeElapsedColumn()),
    )
    is_shown = is_wanted and console.is_terminal
    shown = progress.Progress(
        *columns, text, console=console, disable=not is_shown, transient=True, redirect_stdout=False
    )
    shown.add_task("", total=None)
    return shown
