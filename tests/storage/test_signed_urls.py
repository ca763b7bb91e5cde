"""Signed URLs and credentials: where they are sent, and that they are never shown."""

import base64
import http.server
import threading
import time
import traceback
from contextlib import contextmanager
from email.utils import formatdate
from pathlib import Path

import aiohttp
import pytest
from support import PNG, Computed, shmloader

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    ImageList,
    SampleError,
    SequentialLoader,
)
from shmloader.errors import hide_secrets, printable
from shmloader.storage import retry
from tools.s3_server import serving

SECRET = "hunter2"
IMAGE = 200, {}, PNG


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.0001)


@contextmanager
def answering(answer):
    """Yield a host, and its requests as (path, headers). `answer(path)` gives the reply."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers))
            if isinstance(reply := answer(self.path), bytes):
                self.wfile.write(reply)
                return
            status, headers, body = reply
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value).encode().decode("latin-1"))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.005,))).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
            thread.join()


def redirect(location):
    return 302, {"Location": location}, b""


def load(url, **storage_options):
    [(images, _)] = SequentialLoader(ImageList([url], storage_options=storage_options))
    assert images.shape == (1, 3, 4, 3)


def shown(error):
    """All that a log could show of an error, even of a context that a traceback leaves out."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception(error)) + repr(error)
    return text + shown(error.__cause__ or error.__context__)


@pytest.mark.parametrize(
    ("url", "hidden"),
    [
        ("https://me:pw@host:8/a.png?sig=x&y=z", "https://***@host:8/a.png?***"),
        ("https://token@host/a@2x.png", "https://***@host/a@2x.png"),
        ("ftp://me@work:p@w@host/a.png", "ftp://***@host/a.png"),
        ("s3://key:a/b?c d@bucket/a.png", "s3://***@bucket/a.png"),
        ("HTTP://host/it's a.png?name=a b&sig=x", "HTTP://host/it's a.png?***"),
        ("http://host/a.png?token", "http://host/a.png?***"),
        ("http://host/a.png?sig=x&next=http://host/b&key=y", "http://host/a.png?***"),
        ("http://host?mail=a@b&sig=x", "http://host?***"),
        ("http://host/get?file=cat.png&sig=x", "http://host/get?***=cat.png"),
        ("http://host/a.zip?sig=x/cat/1.png", "http://host/a.zip?***/1.png"),
        ("az://box/a.png?sv=1&sig=x", "az://box/a.png?***"),
        ("http:/me:pw@host/a.png?sig=x", "http:/***@host/a.png?***"),
        ("http://[::1]:80/a@2x.png", None),
        ("http://host:80/a@2x.png", None),
        ("s3://bucket/why?.png", None),
        ("data/me:you@home/a.png?width=3", None),
    ],
)
def test_only_the_login_and_the_query_are_hidden(url, hidden):
    assert printable(url) == (hidden := hidden or url)
    for text in ("sample 1 ({}): it failed", "url='{}'", "{0}, {0}.\nWhy? Ask me@home."):
        assert hide_secrets(text.format(url)) == text.format(hidden)
        assert hide_secrets(text.format(hidden)) == text.format(hidden)


FAULTS = {
    "missing": lambda _: (404, {}, b""),
    "denied": lambda _: (403, {}, b""),
    "busy": lambda _: (503, {}, b""),
    "not an image": lambda _: (200, {}, b"<html>"),
    "not HTTP": lambda path: f"What is {path}\r\n\r\n".encode(),
    "endless redirects": redirect,
    "denied after a redirect": lambda path: (
        (403, {}, b"") if "/store" in path else redirect(f"/store?sig={SECRET}")
    ),
    "bad redirect": lambda _: redirect(f"http://127.0.0.1:port/a?sig={SECRET}"),
}
SIGNED = [
    "http://me:{secret}@{host}/{name}",
    "http://{host}/{name}?a=b%2Fc&sig={secret}",
    "http://{host}/é's {name}?a=b c&sig={secret}",
    "http://me:{secret}/{secret}@{host}/{name}",
]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("url", SIGNED)
@pytest.mark.slow
def test_an_error_names_the_file_without_its_secrets(url, fault):
    with answering(FAULTS[fault]) as (host, _):
        image, archive = (url.format(secret=SECRET, host=host, name=n) for n in ("a.png", "a.zip"))
        with pytest.raises(SampleError, match=r"a\.png") as by_loader:
            load(image)
        with pytest.raises(DatasetError, match=r"a\.zip") as by_archive:
            ImageFolder([archive])
        dataset = ImageList([image])
        with pytest.raises((OSError, ValueError, aiohttp.ClientError)) as by_index:
            dataset[0]
        dataset._files.filesystem.close()
    for caught in (by_loader, by_archive, by_index):
        assert SECRET not in shown(caught.value)


@pytest.mark.parametrize("root", ["me:{secret}@{host}/train", "{host}/train?sig={secret}"])
@pytest.mark.parametrize("fault", ["denied", "not an image"])
def test_a_folders_error_hides_its_secrets(root, fault):
    with (
        answering(FAULTS[fault]) as (host, _),
        pytest.raises(DatasetError, match="train") as caught,
    ):
        ImageFolder("http://" + root.format(secret=SECRET, host=host))
    assert SECRET not in shown(caught.value)


def test_a_url_that_went_through_pathlib_is_hidden_too():
    with pytest.raises(SampleError, match=r"a\.png") as caught:
        load(Path(f"http://me:{SECRET}@127.0.0.1/a.png?sig={SECRET}"))
    assert SECRET not in shown(caught.value)


def test_warnings_and_listed_errors_hide_the_urls_in_a_datasets_own_exception():
    def sample(index):
        if index:
            raise OSError(f"no reply from https://127.0.0.1/a.png?sig={SECRET}")
        return index

    loader = DataLoader(Computed(2, sample), 2, on_error="skip", max_errors=1, backend="thread")
    with loader, pytest.warns(UserWarning, match=r"a\.png") as warned:
        list(loader)
    assert SECRET not in str(warned[0].message) + shown(loader.errors[0])


@pytest.mark.slow
def test_s3_errors_hide_the_secrets(tmp_path):
    urls = [f"s3://me:{SECRET}{rest}@images/a.png" for rest in ("", "/more")]
    with serving(tmp_path) as server:
        for url in [*urls, f"{server.url}/a.png?sig={SECRET}"]:
            with pytest.raises(SampleError, match=r"a\.png") as caught:
                load(url, **server.storage_options)
            assert SECRET not in shown(caught.value)


@pytest.mark.slow
def test_the_commands_hide_the_secrets():
    page = 200, {}, b'<a href="a.png">'
    with answering(lambda path: page if path.endswith("/") else (403, {}, b"")) as (host, _):
        url = f"http://me:{SECRET}@{host}/train"
        for arguments in (["check", url], ["pack", url, "out.zip"], ["check", "data", url]):
            done = shmloader(*arguments)
            output = done.stdout + done.stderr
            assert done.returncode and f"{host}/train" in output and SECRET not in output


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Cb%7E.png?key=a%2Fb&sig=c%2bd%3D~", None),
        ("/a%2Cb.png?list[]=a|b&sig=c%2Fd", None),
        ("/é 100%.png?name=a b&sig=c%2Fd#top", "/%C3%A9%20100%25.png?name=a%20b&sig=c%2Fd"),
    ],
)
def test_a_signed_url_is_sent_as_written_and_so_is_a_redirect_to_it(written, sent):
    def answer(path):
        location = {"/relative": written, "/absolute": f"http://{host}{written}"}.get(path)
        return redirect(location) if location else IMAGE

    with answering(answer) as (host, requests):
        for path in (written, "/relative", "/absolute"):
            load(f"http://{host}{path}")
    assert [path for path, _ in requests[::2]] == [sent or written] * 3


@pytest.mark.parametrize(
    ("login", "options"),
    [
        (f"me:{SECRET}@", {}),
        ("", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
        ("", {"headers": {"X-Api-Key": SECRET}}),
        ("", {"cookies": {"session": SECRET}}),
        ("", {"client_kwargs": {"headers": {"X-Api-Key": SECRET}}}),
        ("", {"client_kwargs": {"cookies": {"session": SECRET}}}),
    ],
)
def test_credentials_follow_a_redirect_only_within_their_origin(login, options):
    def has_secret(request):
        text = str(request[1])
        return SECRET in text or base64.b64encode(f"me:{SECRET}".encode()).decode() in text

    def answer(path):
        steps = {"/1": "2", "/2": f"http://{home}/3", "/3": f"http://{other}/4", "/4": "/5"}
        return redirect(steps[path]) if path in steps else IMAGE

    headers = options.get("headers", {}) | {"User-Agent": "trainer"}
    with answering(answer) as (home, at_home), answering(answer) as (other, elsewhere):
        load(f"http://{login}{home}/1", **options | {"headers": headers})
    assert list(map(has_secret, at_home + elsewhere)) == [True, True, True, False, False]
    assert elsewhere[-1][1]["User-Agent"] == "trainer"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize(
    "headers",
    [
        lambda _: {"Retry-After": 1},
        lambda now: {"Retry-After": formatdate(now + 2, usegmt=True)},
        lambda now: {"Retry-After": formatdate(now - 99), "Date": formatdate(now - 100)},
    ],
    ids=["seconds", "date", "date on a slow clock"],
)
def test_retry_after_is_honoured(protocol, headers):
    times = []

    def answer(_):
        times.append(time.time())
        return IMAGE if len(times) > 1 else (429, headers(times[0]), b"")

    with answering(answer) as (host, _):
        if protocol == "http":
            load(f"http://{host}/a.png")
        else:
            options = {"endpoint_url": f"http://{host}", "key": "dummy", "secret": "dummy"}
            load("s3://images/a.png", **options, client_kwargs={"region_name": "us-east-1"})
    assert len(times) == 2 and times[1] - times[0] > 0.99


@pytest.mark.parametrize("value", ["soon", "-1", formatdate(1), "1 Jan 99999 00:00:00 GMT"])
def test_a_retry_after_that_is_past_or_invalid_is_ignored(value):
    replies = iter([(503, {"Retry-After": value}, b""), IMAGE])
    with answering(lambda _: next(replies)) as (host, requests):
        load(f"http://{host}/a.png")
    assert len(requests) == 2
