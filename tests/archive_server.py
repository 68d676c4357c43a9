"""A loopback HTTP server whose archives have the official layouts."""

import hashlib
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from scipy.io import savemat

from popseg_datasets.builtin import voc
from popseg_datasets.loading import read_mask
from popseg_datasets.source import Archive
from tests.support import write_voc


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        content = (server.directory / self.path[1:]).read_bytes()
        start = int(self.headers["Range"][6:-1]) if server.supports_ranges else 0
        server.requests.append((self.path, start))
        if server.error_responses:
            status, retry_after = server.error_responses.pop(0)
            self.send_response(status)
            if retry_after is not None:
                self.send_header("Retry-After", retry_after)
            return self.end_headers()
        if server.remaining_bytes <= 0 or start >= len(content):
            return self.send_error(503 if server.remaining_bytes <= 0 else 416)
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        body = content[start : start + min(server.remaining_bytes, server.max_response_bytes)]
        server.remaining_bytes -= len(body)
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def start_archive_server(directory):
    """Serves `directory`. The server first sends each (status, Retry-After) of its `error_responses`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.directory, server.requests, server.error_responses = directory, [], []
        server.supports_ranges, server.remaining_bytes, server.max_response_bytes = True, 10**9, 10**9
        directory.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def serve_archives(server, dataset_spec, root, directories):
    """Returns `dataset_spec` with URLs on `server`, for archives of `directories` under `root`."""
    archives = []
    for official_archive, directory in zip(dataset_spec.archives, directories, strict=True):
        file = server.directory / official_archive.url.rsplit("/", 1)[1]
        archive_format = {".tar": "tar", ".tgz": "gztar", ".zip": "zip"}[file.suffix]
        Path(shutil.make_archive(root / "archive", archive_format, root, directory)).replace(file)
        algorithm = official_archive.checksum.split(":")[0]
        checksum = f"{algorithm}:{hashlib.new(algorithm, file.read_bytes()).hexdigest()}"
        archives.append(
            Archive(
                f"http://127.0.0.1:{server.server_port}/{file.name}", official_archive.size // 1000, checksum
            )
        )
    return replace(dataset_spec, archives=archives)


def serve_voc(server, directory):
    """Writes VOC and SBD into `directory`, and returns a spec that downloads them from `server`."""
    root = write_voc(directory)
    sbd = directory / "benchmark_RELEASE/dataset/cls"
    sbd.mkdir(parents=True)
    for mask in (root / "SegmentationClassAug").iterdir():
        savemat(sbd / f"{mask.stem}.mat", {"GTcls": {"Segmentation": read_mask(str(mask))}})
    shutil.rmtree(root / "SegmentationClassAug")
    (root / "ImageSets/Segmentation/trainaug.txt").unlink()
    return serve_archives(server, voc.DATASET_SPEC, directory, ["VOCdevkit", "benchmark_RELEASE"])
