"""Retries of denied S3 requests, against a loopback server that returns scripted responses."""

import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.errors import StorageError
from orchestrator.storage.s3 import S3Path
from tests.sandbox import MOCK_AWS_ENVIRONMENT

CONTENT = b"content"


class S3Handler(BaseHTTPRequestHandler):
    """Denies the server's next `denial_count` requests, and all that are not signed with its `access_key`."""

    protocol_version = "HTTP/1.1"

    def send_scripted_response(self):
        server, status, body = self.server, 200, CONTENT
        server.request_count += 1
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.denial_count or f"Credential={server.access_key}/" not in self.headers["Authorization"]:
            server.denial_count = max(server.denial_count - 1, 0)
            status, body = 403, f"<Error><Code>{server.error_code}</Code></Error>".encode()
        elif self.path.endswith("/missing"):
            status, body = 404, b""
        elif self.command == "PUT":
            server.write_count += 1
            body = b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = send_scripted_response

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), S3Handler) as server:
        server.request_count = server.denial_count = server.write_count = 0
        server.access_key, server.error_code = MOCK_AWS_ENVIRONMENT["AWS_ACCESS_KEY_ID"], "AccessDenied"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in (MOCK_AWS_ENVIRONMENT | {"AWS_ENDPOINT_URL": endpoint}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def directory():
    return S3Path(f"{uuid.uuid4().hex}/run")


@pytest.fixture
def delays(monkeypatch):
    """The arguments of all calls of `time.sleep`, which only advances `time.monotonic`."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(delays))
    return delays


@pytest.mark.parametrize("error_code", ["AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch"])
def test_denial_after_a_successful_request_is_retried_with_backoff(server, directory, delays, error_code):
    file, server.error_code = directory / "file", error_code
    assert file.read_bytes() == CONTENT
    server.denial_count = 3
    file.write_bytes(CONTENT)
    assert (server.write_count, len(delays)) == (1, 3)
    assert delays[0] < delays[1] < delays[2]
    server.denial_count = 2
    assert file.read_bytes() == CONTENT


def test_missing_object_counts_as_a_successful_request(server, directory, delays):
    with pytest.raises(FileNotFoundError):
        (directory / "missing").read_bytes()
    server.denial_count = 1
    assert (directory / "file").read_bytes() == CONTENT


def test_first_denial_in_a_bucket_is_not_retried(server, directory, delays):
    S3Path(f"{uuid.uuid4().hex}/file").read_bytes()
    server.access_key, server.request_count = "other", 0
    for _ in range(2):
        with pytest.raises(StorageError, match=f"Cannot use {directory}.*ACCESS_DENIED"):
            (directory / "file").read_bytes()
    assert (server.request_count, delays) == (2, [])


def test_persistent_denial_warns_once_and_fails_after_the_timeout(
    server, directory, delays, monkeypatch, caplog
):
    monkeypatch.setenv("POPSEG_STORAGE_SECONDS", "20")
    (directory / "file").read_bytes()
    server.access_key = "other"
    with pytest.raises(StorageError, match="ACCESS_DENIED"):
        (directory / "file").read_bytes()
    assert 20 <= sum(delays) < 26
    assert caplog.messages == [f"Access to {directory}/file was denied. Retrying for up to 20 s."]


def test_retry_reloads_the_credentials(server, directory, delays, monkeypatch, tmp_path):
    def rotate_access_key(access_key):
        server.access_key = access_key
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id = {access_key}\naws_secret_access_key = test\n"
        )

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for access_key in ("first", "second"):
        rotate_access_key(access_key)
        assert (directory / "file").read_bytes() == CONTENT
