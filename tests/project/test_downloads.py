"""The download scripts, copied to a scratch project and pointed at a loopback server."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image
from support import REPO, encode, noise

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

IMAGE = encode(Image.new("RGB", (1024, 1024), "teal"), "PNG")


def archive():
    buffer, picture = io.BytesIO(), encode(noise(99, 99), "JPEG")
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo("imagenette2-160/train/n01/a.JPEG")
        member.size = len(picture)
        tar.addfile(member, io.BytesIO(picture))
    return buffer.getvalue()


ARCHIVE = archive()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mood = self.server.moods.pop(0) if self.server.moods else self.server.usual
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path, start))
        body = ARCHIVE if self.path.endswith(".tgz") else IMAGE
        if mood == "busy":
            return self.send_error(503)
        if mood == "html":
            body = b"<html>Quota exceeded</html>"
        if mood == "flipped":
            body = body[:99] + bytes([body[99] ^ 1]) + body[100:]
        if start and mood not in ("html", "no ranges"):
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            body = body[start:]
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if mood == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path):
    project = tmp_path / "my project"
    shutil.copytree(REPO / "tools", project / "tools")
    row = f"160\timagenette2-160\t{len(ARCHIVE)}\t{hashlib.md5(ARCHIVE).hexdigest()}\n"
    (project / "tools/imagenette.tsv").write_text(row + f"full\thuge\t{10**17}\tnone\n")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.moods, server.usual, server.requests, server.data = [], "good", [], project / "data"
        url = f"http://127.0.0.1:{server.server_port}"
        server.run = lambda name, *arguments: subprocess.run(
            [project / f"tools/download_{name}.sh", *arguments],
            env=os.environ | {"MIRROR": url, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def files(mirror):
    return sorted(str(p.relative_to(mirror.data)) for p in mirror.data.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "moods", [[], ["busy"], ["html"], ["cut", "no ranges", "no ranges"]], ids=str
)
@pytest.mark.slow
def test_imagenette_is_verified_unpacked_and_fetched_once(mirror, moods):
    mirror.moods += moods
    for _ in range(2):
        done = mirror.run("imagenette", "160")
        assert done.returncode == 0, done.stderr
    assert files(mirror) == ["imagenette2-160/train/n01/a.JPEG"]
    assert len(mirror.requests) == (3 if "cut" in moods else len(moods) + 1)


@pytest.mark.slow
def test_a_later_run_resumes_and_an_error_page_does_not_cost_the_progress(mirror):
    mirror.moods, mirror.usual = ["cut"], "html"
    assert mirror.run("imagenette", "160").returncode == 1
    assert files(mirror) == ["imagenette2-160.tgz.part"]
    mirror.usual = "good"
    assert mirror.run("imagenette", "160").returncode == 0
    assert mirror.requests[-1] == ("/imagenette2-160.tgz", 1000)


@pytest.mark.slow
def test_ffhq_fetches_only_what_is_missing(mirror):
    mirror.moods = ["cut"]
    assert "2 of 2 images" in mirror.run("ffhq_dataset", "2").stderr
    assert sorted(start for _, start in mirror.requests) == [0, 0, 1000]
    assert mirror.run("ffhq_dataset", "3").returncode == 0
    assert mirror.requests[3:] == [("/Part1/00002.png", 0)]
    assert files(mirror) == [f"ffhq/00000/0000{number}.png" for number in range(3)]
    assert all((mirror.data / name).read_bytes() == IMAGE for name in files(mirror))


@pytest.mark.slow
def test_ffhq_numbers_its_folders_and_parts(mirror):
    for number in range(10_000):
        folder = mirror.data / f"ffhq/{number // 1000:02}000"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number:05}.png").touch()
    assert mirror.run("ffhq_dataset", "10001").returncode == 0
    assert mirror.requests == [("/Part2/10000.png", 0)]
    assert (mirror.data / "ffhq/10000/10000.png").exists()


@pytest.mark.parametrize("mood", ["html", "flipped"])
@pytest.mark.parametrize("command", [("imagenette", "160"), ("ffhq_dataset", "50")], ids=str)
@pytest.mark.slow
def test_a_wrong_reply_is_never_kept(mirror, command, mood):
    mirror.usual = mood
    done = mirror.run(*command)
    assert done.returncode == 1 and "not the expected file" in done.stderr
    assert files(mirror) == [] and len(mirror.requests) < 30


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("imagenette", "full"), "MB free"),
        (("imagenette", "640"), "usage"),
        (("ffhq_dataset", "70001"), "usage"),
        (("ffhq_dataset", "many"), "usage"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(mirror, command, message):
    done = mirror.run(*command)
    assert done.returncode == 1 and message in done.stderr and not mirror.requests
