"""moto's S3 server on loopback, with a share of its replies cut short. For tests and benchmarks."""

from __future__ import annotations

import logging
import os
import random
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

BUCKET = "images"


class S3(NamedTuple):
    url: str
    storage_options: dict[str, Any]
    process: subprocess.Popen[str]

    def replies(self) -> tuple[int, int]:
        """How many downloads there have been, and how many of them were cut short."""
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        sent, cut = map(int, self.process.stdout.readline().split())
        return sent, cut


@contextmanager
def serving(folder: Path, cut_share: float = 0.0, page_size: int = 1000) -> Iterator[S3]:
    """A server whose one bucket holds a copy of `folder`. It lists `page_size` names at a time."""
    settings = {"AWS_EC2_METADATA_DISABLED": "true", "MOTO_S3_DEFAULT_MAX_KEYS": str(page_size)}
    with subprocess.Popen(
        [sys.executable, __file__, str(folder), str(cut_share)],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout
            options = {
                "endpoint_url": f"http://127.0.0.1:{int(process.stdout.readline())}",
                "key": "dummy",
                "secret": "dummy",
                "client_kwargs": {"region_name": "us-east-1"},
            }
            yield S3(f"s3://{BUCKET}", options, process)
        finally:
            process.kill()


class _Cutting:
    def __init__(self, application: Any, share: float) -> None:
        self.sent = self.cut = 0
        self._application = application
        self._share = share
        self._random = random.Random(0)

    def __call__(self, request: dict[str, Any], start_reply: Any) -> Iterable[bytes]:
        body = b"".join(self._application(request, start_reply))
        if request["REQUEST_METHOD"] != "GET":
            return [body]
        self.sent += 1
        if self._random.random() >= self._share:
            return [body]
        self.cut += 1
        return [body[: int(len(body) * self._random.random())]]  # and the server hangs up


def _main(folder: Path, cut_share: float) -> None:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = create_backend_app("s3")
    client = moto.test_client()
    client.put(f"/{BUCKET}")
    for path in sorted(folder.rglob("*")):
        key = quote(path.relative_to(folder).as_posix())
        if path.is_file():
            client.put(f"/{BUCKET}/{key}", data=path.read_bytes())
        elif not any(path.iterdir()):
            client.put(f"/{BUCKET}/{key}/")
    server = make_server("127.0.0.1", 0, cutting := _Cutting(moto, cut_share), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    for _ in sys.stdin:
        print(cutting.sent, cutting.cut, flush=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), float(sys.argv[2]))
