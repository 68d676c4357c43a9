"""Abandoned temporary directories are removed, and all other directories are kept."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator.cluster.temporary_directories import MARKER_NAME, create_temporary_directory

CREATOR_SCRIPT = """
import sys
from orchestrator.cluster.temporary_directories import create_temporary_directory

with create_temporary_directory() as directory:
    (directory / "logs").mkdir()
    (directory / "logs/ray.log").touch()
    print(directory, flush=True)
    sys.stdin.readline()
"""


@contextmanager
def start_creator_process(parent_directory):
    """Yields the temporary directory of a subprocess, and kills that process on exit."""
    with subprocess.Popen(
        [sys.executable, "-c", CREATOR_SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(parent_directory)},
    ) as process:
        try:
            yield Path(process.stdout.readline().strip())
        finally:
            process.kill()


def create_abandoned_directory(parent_directory):
    with start_creator_process(parent_directory) as directory:
        assert directory.parent == parent_directory
    return directory


def trigger_cleanup(parent_directory):
    with create_temporary_directory(parent_directory):
        pass


def test_directory_is_removed_only_after_its_process_is_killed(tmp_path):
    with start_creator_process(tmp_path) as directory:
        trigger_cleanup(tmp_path)
        assert (directory / "logs/ray.log").exists()
    assert directory.exists()
    trigger_cleanup(tmp_path)
    assert not list(tmp_path.iterdir())


def test_directory_survives_cleanup_in_its_own_process_and_is_removed_on_error(tmp_path):
    with pytest.raises(KeyboardInterrupt), create_temporary_directory(tmp_path) as directory:
        trigger_cleanup(tmp_path)
        assert directory.is_dir()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_unmarked_directories_copies_and_symlink_targets_are_kept(tmp_path):
    (parent_directory := tmp_path / "parent").mkdir()
    (other_directory := tmp_path / "other").mkdir()
    link_target = create_abandoned_directory(other_directory)
    abandoned_directory = create_abandoned_directory(parent_directory)
    shutil.copytree(abandoned_directory, parent_directory / "popseg-backup")
    (abandoned_directory / "link").symlink_to(link_target)
    (parent_directory / link_target.name).symlink_to(link_target)
    (parent_directory / "popseg-results").mkdir()
    (parent_directory / "popseg-notes.txt").touch()
    (parent_directory / "popseg-linked").mkdir()
    (tmp_path / "marker").write_text("popseg-linked")
    (parent_directory / "popseg-linked" / MARKER_NAME).symlink_to(tmp_path / "marker")
    expected_entries = set(parent_directory.iterdir()) - {abandoned_directory}

    trigger_cleanup(parent_directory)
    assert set(parent_directory.iterdir()) == expected_entries
    assert (link_target / "logs/ray.log").exists()


def test_directory_of_another_user_is_kept(tmp_path, monkeypatch):
    directory = create_abandoned_directory(tmp_path)
    monkeypatch.setattr(os, "getuid", lambda: directory.stat().st_uid + 1)
    trigger_cleanup(tmp_path)
    assert (directory / "logs/ray.log").exists()
