"""The S3 lease and request retries, against a moto server on loopback."""

import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack

import boto3
import pytest
from moto.server import ThreadedMotoServer

from orchestrator.errors import InputError, StorageError
from orchestrator.storage import files
from orchestrator.storage.files import acquire_lock, parse_location, write_atomically
from tests.sandbox import MOCK_AWS_ENVIRONMENT, wait_until

pytestmark = pytest.mark.multiprocess

HEARTBEAT_SECONDS = 0.25
OTHER_OWNER_ID = b"f" * 32
DRIVER_SCRIPT = f"""
import sys
from orchestrator.errors import StorageError
from orchestrator.storage import files

files._HEARTBEAT_SECONDS = {HEARTBEAT_SECONDS}
run_directory = files.parse_location(sys.argv[1])
with files.acquire_lock(run_directory / ".lock", "busy"):
    print("acquired", flush=True)
    sys.stdin.readline()
    try:
        files.write_atomically(run_directory / "run.json", b"stalled")
    except StorageError as error:
        print(error)
"""


class MockS3:
    """A bucket on a restartable server. Its boto3 client is not subject to this process's leases."""

    def __init__(self, monkeypatch):
        self.port, self.bucket = 0, uuid.uuid4().hex
        self.start_server()
        environment = MOCK_AWS_ENVIRONMENT | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        self.client = boto3.client("s3")
        self.client.create_bucket(Bucket=self.bucket)
        self.run_directory = parse_location(f"s3://{self.bucket}/run")
        self.lease_file = self.run_directory / ".lock"

    def start_server(self):
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def replace_lease_owner(self):
        self.client.put_object(Bucket=self.bucket, Key="run/.lock", Body=OTHER_OWNER_ID)


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", HEARTBEAT_SECONDS)
    mock = MockS3(monkeypatch)
    yield mock
    mock.server.stop()


def test_suspended_driver_stops_writing_and_preserves_the_new_lease(s3):
    command = [sys.executable, "-c", DRIVER_SCRIPT, str(s3.run_directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert driver.stdout.readline() == "acquired\n"
            driver.send_signal(signal.SIGSTOP)
            time.sleep(HEARTBEAT_SECONDS)  # Lets the server finish a heartbeat that was already sent.
            with acquire_lock(s3.lease_file, "busy"):
                expected_owner_id = s3.lease_file.read_bytes()
                write_atomically(s3.run_directory / "run.json", b"successor")
                driver.send_signal(signal.SIGCONT)
                output, _ = driver.communicate("\n", timeout=60)
                assert driver.returncode == 0
                assert "another driver took over its lease" in output
                assert s3.lease_file.read_bytes() == expected_owner_id
                assert (s3.run_directory / "run.json").read_bytes() == b"successor"
                write_atomically(s3.run_directory / "report.html", b"successor")
        finally:
            driver.kill()


def test_takeover_blocks_writes_and_deletions_before_the_next_heartbeat(s3, monkeypatch):
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 3600)
    file = s3.run_directory / "base/key/manifest.json"
    with acquire_lock(s3.lease_file, "busy"):
        write_atomically(file, b"before")
        s3.replace_lease_owner()
        with pytest.raises(StorageError, match="another driver took over"):
            write_atomically(file, b"after")
        with pytest.raises(StorageError, match="another driver took over"):
            file.unlink(missing_ok=True)
        write_atomically(parse_location(f"{s3.run_directory}2/run.json"), b"another run directory")
    assert (file.read_bytes(), s3.lease_file.read_bytes()) == (b"before", OTHER_OWNER_ID)


def test_deleted_lease_blocks_writes(s3):
    with acquire_lock(s3.lease_file, "busy"):
        s3.client.delete_object(Bucket=s3.bucket, Key="run/.lock")
        with pytest.raises(StorageError, match="another process deleted its lease"):
            write_atomically(s3.run_directory / "run.json", b"")


def test_path_pickled_for_a_worker_checks_the_driver_lease(s3):
    with acquire_lock(s3.lease_file, "busy"):
        worker_directory = pickle.loads(pickle.dumps(s3.run_directory))
    assert worker_directory == s3.run_directory
    write_atomically(worker_directory / "a", b"")
    s3.replace_lease_owner()
    with pytest.raises(StorageError, match="another driver took over"):
        write_atomically(worker_directory / "b", b"")


def test_outage_without_takeover_keeps_the_lease(s3):
    with acquire_lock(s3.lease_file, "busy"):
        heartbeat_file = s3.run_directory / f".lock.{s3.lease_file.read_bytes().decode()}"
        s3.server.stop()
        (timer := threading.Timer(8 * HEARTBEAT_SECONDS, s3.start_server)).start()
        write_atomically(s3.run_directory / "run.json", b"written")
        timer.join()
        previous_heartbeat = heartbeat_file.read_bytes()
        wait_until(lambda: heartbeat_file.read_bytes() != previous_heartbeat, 30)
    assert (s3.run_directory / "run.json").read_bytes() == b"written"


def test_retried_write_detects_a_takeover_during_the_outage(s3, monkeypatch):
    sleep = time.sleep

    def take_over_during_backoff(seconds):
        monkeypatch.setattr(time, "sleep", sleep)
        s3.start_server()
        s3.replace_lease_owner()

    with acquire_lock(s3.lease_file, "busy"):
        s3.server.stop()
        monkeypatch.setattr(time, "sleep", take_over_during_backoff)
        with pytest.raises(StorageError, match="another driver took over"):
            write_atomically(s3.run_directory / "run.json", b"")
    assert not (s3.run_directory / "run.json").exists()


def test_held_lease_is_refused_and_released_lease_is_acquired_without_waiting(s3, monkeypatch):
    with acquire_lock(s3.lease_file, "busy"), ExitStack() as stack, pytest.raises(InputError, match="busy"):
        stack.enter_context(acquire_lock(s3.lease_file, "busy"))
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 60)
    start_time = time.monotonic()
    with acquire_lock(s3.lease_file, "busy"):
        assert time.monotonic() - start_time < 60
    assert s3.run_directory.list_files() == [".lock"]


def test_expired_lease_of_an_earlier_version_is_acquired(s3):
    s3.lease_file.write_bytes(b"\xff" * 16)
    with acquire_lock(s3.lease_file, "busy"):
        write_atomically(s3.run_directory / "run.json", b"")


def test_permanent_errors_are_not_retried(s3, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("the request was retried"))
    with pytest.raises(FileNotFoundError):
        (s3.run_directory / "missing").read_bytes()
    with pytest.raises(StorageError, match=f"Cannot use s3://{s3.bucket}-missing"):
        parse_location(f"s3://{s3.bucket}-missing/run/file").write_bytes(b"content")
