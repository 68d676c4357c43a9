"""Tests downloads from a loopback server whose archives have the official layouts."""

import os
import time
from email.utils import formatdate

import pytest
from PIL import Image

from orchestrator.experiment.resolve import resolve
from orchestrator.workflows.sweep import preview_sweep
from popseg_datasets import catalog
from popseg_datasets.builtin import ade20k, coco
from popseg_datasets.source import DataError
from tests.archive_server import serve_archives, serve_voc, start_archive_server
from tests.support import SILENT_REPORTER, prepare_run, write_coco

CURRENT_TIME = 1_800_000_000


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with start_archive_server(tmp_path / "site") as server:
        yield server


@pytest.fixture
def voc_spec(server, tmp_path):
    return serve_voc(server, tmp_path / "files")


@pytest.fixture
def delays(monkeypatch):
    """The arguments of all calls of `time.sleep`, which returns immediately."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


def count_samples(dataset_spec, tmp_path, archive_directory=None):
    listing = catalog.open_listing(
        dataset_spec, None, tmp_path / "cache", SILENT_REPORTER.report_progress, archive_directory
    )
    return len(listing.train), len(listing.val)


def read_archives(directory):
    files = [*directory.glob("*.tar"), *directory.glob("*.tgz")]
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def test_a_sweep_announces_and_downloads_once_and_a_dry_run_never(server, voc_spec, tmp_path, monkeypatch):
    monkeypatch.setitem(catalog.BUILTIN_DATASETS, "voc", voc_spec)
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    assert (
        "GB to download"
        in preview_sweep(resolve(dataset="voc", out=str(tmp_path / "run")), SILENT_REPORTER).text
    )
    assert not server.requests
    events = []
    monkeypatch.setattr(
        SILENT_REPORTER, "print_message", lambda message: events.append((message, len(server.requests)))
    )
    monkeypatch.setattr(
        SILENT_REPORTER, "report_progress", lambda label, done, total: events.append((label, done == total))
    )
    for _ in range(2):
        assert len(prepare_run(tmp_path / "run", "dataset=voc")[1].index.train) == 40
    assert events[0][0].startswith("Downloading PASCAL-5i, about 0.0 GB")
    assert events[0][1] == 0
    assert ("Downloading benchmark.tgz (MB)", True) in events
    assert len(server.requests) == 2


def test_coco_archives_are_extracted_and_listed(server, tmp_path):
    dataset_spec = serve_archives(
        server, coco.DATASET_SPEC, write_coco(tmp_path / "files"), ["annotations", "train2014", "val2014"]
    )
    assert count_samples(dataset_spec, tmp_path) == (1, 1)


def test_ade20k_archive_is_extracted_and_listed(server, tmp_path):
    for split in ("training", "validation"):
        for directory, suffix in (("images", "jpg"), ("annotations", "png")):
            (target_directory := tmp_path / "files/ADEChallengeData2016" / directory / split).mkdir(
                parents=True
            )
            Image.new("L", (4, 4)).save(target_directory / f"ADE_{split}.{suffix}")
    assert count_samples(
        serve_archives(server, ade20k.DATASET_SPEC, tmp_path / "files", ["ADEChallengeData2016"]), tmp_path
    ) == (
        1,
        1,
    )


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(server, voc_spec, tmp_path, delays, supports_ranges):
    server.remaining_bytes, server.supports_ranges = 5000, supports_ranges
    with pytest.raises(DataError, match=r"Cannot download .*VOCtrainval.*again to resume"):
        count_samples(voc_spec, tmp_path)
    server.remaining_bytes, server.requests = 10**9, []
    assert count_samples(voc_spec, tmp_path) == (40, 8)
    assert server.requests[0] == ("/VOCtrainval_11-May-2012.tar", 5000 if supports_ranges else 0)


@pytest.mark.parametrize(("byte_limit", "request_count"), [(0, 5), (5000, 6)])
def test_download_stops_after_five_attempts_without_progress(
    server, voc_spec, tmp_path, delays, byte_limit, request_count
):
    server.remaining_bytes = byte_limit
    with pytest.raises(DataError, match=r"Cannot download .*503"):
        count_samples(voc_spec, tmp_path)
    assert len(server.requests) == request_count


def test_a_corrupt_archive_is_discarded(server, voc_spec, tmp_path):
    file = server.directory / "benchmark.tgz"
    valid_content = file.read_bytes()
    file.write_bytes(valid_content[:-1] + b"!")
    with pytest.raises(DataError, match=r"benchmark\.tgz arrived with md5"):
        count_samples(voc_spec, tmp_path)
    file.write_bytes(valid_content)
    assert count_samples(voc_spec, tmp_path) == (40, 8)
    assert [path for path, _ in server.requests].count("/VOCtrainval_11-May-2012.tar") == 1


def test_backoff_is_exponential_with_jitter(server, voc_spec, tmp_path, delays):
    for name in ("first", "second"):
        server.error_responses = [(500, None), (502, None), (408, None), (429, None)]
        assert count_samples(voc_spec, tmp_path / name) == (40, 8)
    for delay, minimum in zip(delays, [1, 2, 4, 8] * 2, strict=True):
        assert minimum <= delay <= 2 * minimum
    assert delays[:4] != delays[4:]


def test_backoff_does_not_grow_while_the_file_does(server, voc_spec, tmp_path, delays):
    server.max_response_bytes = 10_000
    assert count_samples(voc_spec, tmp_path) == (40, 8)
    assert len(delays) > 5
    assert max(delays) <= 2


@pytest.mark.parametrize(
    ("status", "retry_after", "expected_seconds"),
    [
        (429, "30", 30),
        (503, "30", 30),
        (503, formatdate(CURRENT_TIME + 45, usegmt=True), 45),
        (503, time.asctime(time.gmtime(CURRENT_TIME + 45)), 45),
        (429, "86400", 300),
        (503, formatdate(CURRENT_TIME + 86400, usegmt=True), 300),
        (503, formatdate(CURRENT_TIME - 45, usegmt=True), 1),
        (503, "-5", 1),
        (503, "soon", 1),
        (500, "30", 1),
    ],
)
def test_retry_after_sets_a_bounded_delay(
    server, voc_spec, tmp_path, delays, monkeypatch, status, retry_after, expected_seconds
):
    monkeypatch.setattr(time, "time", lambda: CURRENT_TIME)
    server.error_responses = [(status, retry_after)]
    assert count_samples(voc_spec, tmp_path) == (40, 8)
    (delay,) = delays
    assert expected_seconds <= delay <= expected_seconds + 1


@pytest.mark.parametrize("status", [403, 404])
def test_client_error_is_not_retried_and_names_the_archives_option(
    server, voc_spec, tmp_path, delays, status
):
    server.error_responses = [(status, "1")]
    with pytest.raises(
        DataError, match=rf"{status}.*DIR/VOCtrainval_11-May-2012.tar.*prepare --archives DIR"
    ):
        count_samples(voc_spec, tmp_path)
    assert (len(server.requests), delays) == (1, [])


@pytest.mark.parametrize("directory_name", ["archives", "cache/data/voc"])
def test_local_archive_is_only_read_and_the_missing_one_is_downloaded(
    server, voc_spec, tmp_path, directory_name
):
    (archive_directory := tmp_path / directory_name).mkdir(parents=True)
    (server.directory / "benchmark.tgz").move_into(archive_directory)
    expected = read_archives(archive_directory)
    assert count_samples(voc_spec, tmp_path, archive_directory) == (40, 8)
    assert server.requests == [("/VOCtrainval_11-May-2012.tar", 0)]
    assert read_archives(archive_directory) == expected


def test_local_archive_replaces_a_partial_download(server, voc_spec, tmp_path, delays):
    server.remaining_bytes = 5000
    with pytest.raises(DataError, match="Cannot download"):
        count_samples(voc_spec, tmp_path)
    assert count_samples(voc_spec, tmp_path, server.directory) == (40, 8)
    assert not read_archives(tmp_path / "cache/data/voc")


def test_corrupt_local_archive_is_refused_and_kept(server, voc_spec, tmp_path):
    os.truncate(server.directory / "benchmark.tgz", 100)
    expected = read_archives(server.directory)
    with pytest.raises(DataError, match=r"site/benchmark\.tgz has md5 \w{32}, not \w{32}"):
        count_samples(voc_spec, tmp_path, server.directory)
    assert read_archives(server.directory) == expected
    assert not server.requests
    assert not (tmp_path / "cache/data/voc/benchmark_RELEASE").exists()
