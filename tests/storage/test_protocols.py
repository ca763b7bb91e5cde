"""fsspec's blocking file systems, on real loopback servers and as a script registers them."""

import http.server
import re
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from urllib.parse import urlsplit

import numpy as np
import pytest
from support import PNG, Threaded, augment, epochs, labels, script, tar_of, tar_with

from shmloader import DataLoader, DatasetError, ImageFolder, ImageList, ImageShards, ImageTable

fsspec = pytest.importorskip("fsspec")

FTP = """
import logging
from pyftpdlib import authorizers, handlers, servers
logging.basicConfig(level=logging.ERROR)
handlers.FTPHandler.authorizer = authorizers.DummyAuthorizer()
handlers.FTPHandler.authorizer.add_user("reader", "secret", "/")
lister, refused = handlers.FTPHandler.ftp_MLSD, set()

def list_unless_busy(handler, path):
    if path in refused or "class" not in path:
        return lister(handler, path)
    refused.add(path)
    handler.respond("425 No data connection.")

handlers.FTPHandler.ftp_MLSD = list_unless_busy
server = servers.FTPServer(("127.0.0.1", 0), handlers.FTPHandler)
print(server.address[1], flush=True)
server.serve_forever()
"""
SFTP = """
import socket, paramiko
from paramiko import SFTPAttributes as Attributes

class Login(paramiko.ServerInterface):
    def check_auth_password(self, *login):
        return paramiko.AUTH_SUCCESSFUL if login == ("reader", "secret") else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED

class Files(paramiko.SFTPServerInterface):
    def list_folder(self, path):
        return [Attributes.from_stat(os.lstat(entry), entry.name) for entry in os.scandir(path)]

    def stat(self, path):
        exists = os.path.exists(path)
        return Attributes.from_stat(os.stat(path)) if exists else paramiko.SFTP_NO_SUCH_FILE

    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle()
        handle.readfile = open(path, "rb")
        return handle

key, listener = paramiko.ECDSAKey.generate(), socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    connection = listener.accept()[0]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    transport = paramiko.Transport(connection)
    transport.add_server_key(key)
    transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
    transport.start_server(threading.Event(), Login())
"""


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["ftp", "sftp"])
def test_an_epoch_from_a_real_server_equals_the_local_one(folder, tmp_path, protocol):
    pytest.importorskip({"ftp": "pyftpdlib", "sftp": "paramiko"}[protocol])
    options = {"allow_agent": False, "look_for_keys": False} if protocol == "sftp" else {}
    (linked := tmp_path / "linked").mkdir()
    for each in folder.iterdir():
        (linked / each.name).symlink_to(each)
    with script({"ftp": FTP, "sftp": SFTP}[protocol]) as server:
        address = f"{protocol}://reader:secret@127.0.0.1:{int(server.stdout.readline())}"
        for root in (folder, linked, tar_of(folder, tmp_path / "all.tar")):
            remote = ImageFolder(f"{address}{root}", augment(), storage_options=options)
            local = ImageFolder(root, augment())
            assert epochs(DataLoader(remote, 5, True)) == epochs(Threaded(local, 5, True))
        server.kill()


def register(protocol, hosts):
    """Serve each host's files. An instance fails if two threads use it. Returns the bytes sent."""
    sent = []

    class Remote(fsspec.AbstractFileSystem):
        def __init__(self, host="default", **options):
            super().__init__(**options)
            self.files, self.thread = hosts[host], None

        @classmethod
        def _strip_protocol(cls, path):
            return urlsplit(path).path.rstrip("/")

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": urlsplit(path).hostname}

        def info(self, path, **_):
            self.thread = threading.get_ident()
            time.sleep(0.002)
            if self.thread != threading.get_ident():
                raise ValueError("two threads at once")
            data = self.files[name := self._strip_protocol(path)]
            return {"name": name, "type": "file", "size": len(data), "blob_id": str(len(data))}

        def _open(self, path, mode="rb", block_size=None, **options):
            return File(self, path, mode, "default", **options)

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            sent.append(len(data := self.fs.files[self.path][start:end]))
            return data

    fsspec.register_implementation(protocol, Remote, clobber=True)
    return sent


def test_the_workers_know_a_registered_protocol_and_read_from_the_urls_host():
    register("my-store", {"default": {}, "one": {"/1.png": PNG}, "two": {"/2.png": PNG}})
    dataset = ImageList(["my-store://one/1.png", "my-store://two/2.png"] * 8, range(16))
    assert labels(DataLoader(dataset, 16)) == list(range(16))


class Configured(fsspec.AbstractFileSystem):
    protocol = "configured"

    def cat_file(self, path, start, end, **_):
        return self.storage_options["content"]


@pytest.mark.slow
def test_spawned_workers_get_the_class_and_the_configuration(monkeypatch):
    fsspec.register_implementation("configured", Configured, clobber=True)
    monkeypatch.setitem(fsspec.config.conf, "configured", {"content": PNG})
    loader = DataLoader(ImageList(["configured://0.png"], [7]), multiprocessing_context="spawn")
    assert labels(loader) == [7]


def table_bytes(count):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    images = [PNG + np.random.default_rng(n).bytes(30_000) for n in range(count)]
    rows, file = pa.table({"image": images, "label": range(count)}), pa.BufferOutputStream()
    pq.write_table(rows, file, row_group_size=10)
    return file.getvalue().to_pybytes()


@pytest.mark.filterwarnings("ignore:The row groups")
def test_a_listing_reads_little_and_cache_dir_keeps_a_file_with_a_blob_id(tmp_path):
    sent = register("hub", {"default": {"/0.parquet": (data := table_bytes(60))}})
    assert len(ImageTable("hub://default/0.parquet")) == 60 and sum(sent) < len(data) / 4
    for _ in range(2):
        sent.clear()
        dataset = ImageTable("hub://default/0.parquet")
        assert sorted(labels(Threaded(dataset, 8, True, cache_dir=tmp_path))) == list(range(60))
    assert sum(sent) < len(data) / 4


@contextmanager
def serving(data, choose, clock=()):
    """`choose` turns the range that was asked for into the one to send, or None for a 200."""
    pytest.importorskip("aiohttp")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            sent = choose(range(len(data))[start : last + 1])
            self.send_response_only(206 if sent else 200)
            if sent:
                self.send_header("Content-Range", f"bytes {sent[0]}-{sent[-1]}/{len(data)}")
            for name, moment in zip(("Last-Modified", "Date"), clock, strict=False):
                self.send_header(name, formatdate(moment, usegmt=True))
            body = data[sent.start : sent.stop] if sent else data
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


REPLIES = {
    "200 for the whole": lambda asked: None if len(asked) == 10240 else asked,
    "less": lambda asked: asked[:700],
    "more": lambda asked: range(asked.start // 4096 * 4096, min(asked.stop + 99, 10240)),
}


@pytest.mark.parametrize("reply", REPLIES)
def test_any_valid_reply_to_a_range_is_taken(tmp_path, reply):
    data = tar_with(tmp_path / "0.tar", [("a.cls", b"7"), ("a.png", PNG)]).read_bytes()
    with serving(data, REPLIES[reply]) as address:
        assert labels(Threaded(ImageShards(f"{address}/0.tar"))) == [7]


def test_a_table_that_was_just_uploaded_has_not_changed_until_it_does():
    with serving(table_bytes(20), lambda asked: asked, clock := [1e9, 1e9]) as address:
        dataset = ImageTable(f"{address}/0.parquet")
        assert len(dataset) == 20
        clock[1] += 10
        assert dataset[0][1] == 0
        clock[0] += 9
        with pytest.raises(DatasetError, match="has changed"):
            dataset[19]
        dataset._filesystem.close()
