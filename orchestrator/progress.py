"""Progress output: progress bars on a terminal, and timestamped lines otherwise."""

import os
import sys
import time
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

_LINE_INTERVAL_SECONDS = 60
_FIRST_LINE_DELAY_SECONDS = 5  # A task that finishes within this time prints no line.


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * unit_seconds:
            return f"{seconds / unit_seconds:.{1 if seconds < 10 * unit_seconds else 0}f} {unit}"
    return f"{seconds:.0f} s"


def _format_rate(units_per_second: float) -> str:
    rates = {"s": units_per_second, "min": 60 * units_per_second, "h": 3600 * units_per_second}
    unit = next((unit for unit, rate in rates.items() if rate >= 1), "h")
    return f"{rates[unit]:,.{1 if rates[unit] < 100 else 0}f}/{unit}"


@dataclass
class _BarState:
    task_id: TaskID
    done: int
    started_at: float
    first_increment: tuple[float, int] | None = None
    """The time and count from which the rate is measured, which excludes start-up and resumed steps."""
    printed_at: float = float("-inf")
    printed_count: int | None = None
    printed_finished: bool = False

    def record_count(self, done: int, now: float) -> None:
        if done < self.done:  # A search runs one sweep after another.
            self.first_increment, self.printed_count, self.printed_finished = None, None, False
        elif self.first_increment is None and done > self.done:
            self.first_increment = now, done
        self.done = done

    def measure_rate(self, now: float) -> float | None:
        """Returns the units per second, or None before the second increment."""
        if self.first_increment is None:
            return None
        start_time, start_count = self.first_increment
        if self.done == start_count or now == start_time:
            return None
        return (self.done - start_count) / (now - start_time)

    def is_line_due(self, total: int, now: float) -> bool:
        if self.done == self.printed_count or now - self.started_at <= _FIRST_LINE_DELAY_SECONDS:
            return False
        if self.done >= total:
            return not self.printed_finished
        return (
            self.first_increment is not None
            and self.done > self.first_increment[1]
            and now - self.first_increment[0] > _FIRST_LINE_DELAY_SECONDS  # An earlier rate is too noisy.
            and now - self.printed_at >= _LINE_INTERVAL_SECONDS
        )


class ProgressReporter:
    """Writes to a duplicate of standard error, which is unaffected when Ray's output is redirected."""

    def __init__(self, *, live: bool = True) -> None:
        """If `live` is false, prints plain lines even on a terminal, as redraws disturb a debugger."""
        self._stream = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace")
        self._console = Console(file=self._stream, markup=False, highlight=False, soft_wrap=True)
        self._shows_bars = live and self._console.is_terminal
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._display = Progress(
            *columns,
            TextColumn("{task.fields[time_remaining]}"),
            console=self._console,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
        )
        self._bars: dict[str, _BarState] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._display.live.is_started:
            self._display.stop()
        self._stream.close()

    def print_message(self, message: str) -> None:
        self._console.print(message)

    def report_progress(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if label not in self._bars:
            self._bars[label] = _BarState(self._display.add_task(label, time_remaining=""), done, now)
        bar = self._bars[label]
        bar.record_count(done, now)
        rate = bar.measure_rate(now)
        time_remaining = f"{format_duration((total - done) / rate)} left" if rate and done < total else ""
        if self._shows_bars:
            self._display.start()
            self._display.update(bar.task_id, completed=done, total=total, time_remaining=time_remaining)
        elif bar.is_line_due(total, now):
            fields = [f"{done:,}/{total:,}", _format_rate(rate) if rate else "", time_remaining]
            self.print_message(
                f"{time.strftime('%Y-%m-%d %H:%M:%S')} {label}: {', '.join(filter(None, fields))}"
            )
            bar.printed_at, bar.printed_count, bar.printed_finished = now, done, done >= total
