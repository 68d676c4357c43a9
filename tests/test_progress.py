import re
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from orchestrator.config.machine import Machine
from orchestrator.experiment.resolve import resolve
from orchestrator.progress import ProgressReporter
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.workflows.prepare import plan_with_data
from tests.support import write_voc

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


def collect_lines(events, capfd, monkeypatch):
    """Reports each (second, label, done, total) of `events`, and returns the lines without timestamps."""
    start_time = datetime.now().replace(microsecond=0)
    with ProgressReporter() as reporter:
        for second, *progress in events:
            monkeypatch.setattr(time, "monotonic", lambda second=second: second)
            reporter.report_progress(*progress)
    lines = capfd.readouterr().err.splitlines()
    assert all(start_time <= datetime.fromisoformat(line[:19]) <= datetime.now() for line in lines)
    return [line[20:] for line in lines]


def test_plain_lines_estimate_remaining_time_from_the_measured_rate(capfd, monkeypatch):
    # 100 steps are resumed, start-up takes a minute, and then a step takes two seconds.
    counts = [(0, 100), (60, 101), (62, 102), (80, 111), (1858, 1000), (1990, 1000)]
    events = [(second, "Training [x]", done, 1000) for second, done in counts]
    assert collect_lines([*events, (1990, "Brief", 1, 1)], capfd, monkeypatch) == [
        "Training [x]: 111/1,000, 30.0/min, 30 min left",
        "Training [x]: 1,000/1,000, 30.0/min",
    ]


def test_each_advancing_bar_prints_once_a_minute_and_when_it_finishes(capfd, monkeypatch):
    events = [
        (second, label, min(rate * second, total), total)
        for second in range(200)
        for label, rate, total in [("Fast", 200, 16_000), ("Slow", 2, 1000), ("Queued", 0, 5)]
    ]
    assert collect_lines(events, capfd, monkeypatch) == [
        "Fast: 1,400/16,000, 200/s, 73 s left",
        "Slow: 14/1,000, 2.0/s, 8.2 min left",
        "Fast: 13,400/16,000, 200/s, 13 s left",
        "Slow: 134/1,000, 2.0/s, 7.2 min left",
        "Fast: 16,000/16,000, 200/s",
        "Slow: 254/1,000, 2.0/s, 6.2 min left",
        "Slow: 374/1,000, 2.0/s, 5.2 min left",
    ]


def test_restarted_bar_prints_each_completion(capfd, monkeypatch):
    events = [(second, "Training", done, 10) for second, done in [(0, 0), (10, 10), (11, 0), (20, 10)]]
    assert collect_lines(events, capfd, monkeypatch) == ["Training: 10/10"] * 2


@pytest.mark.parametrize("live", [True, False])
def test_live_selects_bars_or_plain_lines_on_a_terminal(capfd, monkeypatch, live):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with ProgressReporter(live=live) as reporter:
        for second, done in [(0, 0), (60, 10)]:
            monkeypatch.setattr(time, "monotonic", lambda second=second: second)
            reporter.report_progress("Training", done, 10)
    output = capfd.readouterr().err
    is_plain_line = bool(re.fullmatch(f"{TIMESTAMP_PATTERN}Training: 10/10\n", output))
    assert ("\x1b[" in output, is_plain_line) == (live, not live)


@pytest.mark.parametrize(("recipe", "warning_count"), [("paper", 1), ("lite", 0)])
def test_slow_cpu_run_warns_before_images_are_read(tmp_path, recipe, warning_count):
    experiment = resolve(dataset="voc", data_root=write_voc(tmp_path / "data"), recipe=recipe)
    events = []
    reporter = SimpleNamespace(
        print_message=events.append, report_progress=lambda label, *counts: events.append(label)
    )
    plan_with_data(experiment, Machine(2, 0, False), RunDirectory(tmp_path / "run"), reporter)
    assert sum("days" in event and "--recipe lite" in event for event in events) == warning_count
    assert events[warning_count] == "Checking training images"
