"""HTTP and S3, against servers on loopback."""

import http.server
import importlib
import io
import os
import pickle
import shutil
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import pytest
from support import (
    PNG,
    Threaded,
    augment,
    epochs,
    frozen,
    noise,
    run_script,
    seen,
    tar_of,
    tar_with,
    zip_of,
)

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    ImageList,
    ImageShards,
    SampleError,
    SequentialLoader,
)
from shmloader.datasets.index import PathTable
from shmloader.epoch.states import describe
from shmloader.storage import retry
from tools.s3_server import serving


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)


@pytest.fixture(scope="module")
def site(awkward, tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    shutil.copytree(awkward, root / "train")
    zip_of(awkward, root / "a.zip", "train/")
    tar_of(awkward, root / "a.tar")
    (root / "empty.jpg").touch()
    return root


@contextmanager
def http_server(folder, fault=lambda path, attempt: None):
    """`fault` gives a status, "drop", "cut", "stall", "whole" (it ignores Range) or None."""
    attempts, closing = Counter(), threading.Event()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            with suppress(ConnectionError):
                attempts[key := (self.path, self.headers["Range"])] += 1
                self.answer(fault(self.path, attempts[key]), self.translate_path(self.path))

        def list_directory(self, path):
            page = super().list_directory(path).read()
            return io.BytesIO(page.replace(b"%27", b"'").ljust(len(page)))  # some servers leave it

        def answer(self, how, path):
            if how in ("drop", "stall"):
                closing.wait(600 * (how == "stall"))
            elif isinstance(how, int):
                self.send_error(how)
            elif how == "whole" or not os.path.isfile(path):
                super().do_GET()
            else:
                with open(path, "rb") as file:
                    self.send_part(file.read(), how == "cut")

        def send_part(self, data, cut):
            self.send_response(206 if self.headers["Range"] else 200)
            if self.headers["Range"]:
                first, last = map(int, self.headers["Range"][6:].split("-"))
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
                data = data[first : last + 1]
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if cut else data)

    class Server(http.server.ThreadingHTTPServer):
        daemon_threads, request_queue_size = False, 256

    with Server(("127.0.0.1", 0), lambda *given: Handler(*given, directory=folder)) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", attempts
        finally:
            closing.set()
            server.shutdown()
            thread.join()


ROOTS = ["train", "train/", "a.zip", "a.zip/train", "a.tar", "*.zip"]


@pytest.mark.parametrize("root", [*ROOTS, "a.zip?signature=a/b"])
@pytest.mark.slow
def test_http_gives_the_local_batches(site, awkward, root):
    with http_server(site) as (url, _):
        assert seen(f"{url}/{root}", DataLoader) == seen(f"{url}/{root}") == seen(awkward)


@pytest.mark.parametrize("root", ["train", "a.zip"])
@pytest.mark.parametrize("how", [429, 500, 503, "drop", "cut"])
@pytest.mark.slow
def test_passing_faults_are_retried_in_listings_and_reads(site, awkward, root, how):
    with http_server(site, lambda _, attempt: how if attempt <= 3 else None) as (url, _):
        assert seen(f"{url}/{root}") == seen(awkward)


@pytest.mark.slow
def test_a_stalled_request_is_retried(site, awkward, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_TIMEOUT", 0.5)
    with http_server(site, lambda p, n: "stall" if "/3.jpg" in p and n == 1 else None) as (url, _):
        assert seen(f"{url}/train") == seen(awkward)


@pytest.mark.parametrize(("status", "tries"), [(404, 1), (403, 1), (503, retry.TRIES)])
@pytest.mark.slow
def test_a_lasting_fault_is_that_samples_error(site, status, tries):
    with http_server(site, lambda path, _: status if "/3.jpg" in path else None) as (url, attempts):
        paths = [f"{url}/train/zebra/{number}.jpg" for number in range(5)]
        dataset = ImageList([site / "train/cat/1.jpg", *paths], transform=augment())
        with pytest.raises(SampleError, match=str(status)) as caught:
            list(DataLoader(dataset, multiprocessing_context="fork"))
    assert (caught.value.index, caught.value.path) == (4, paths[3])
    assert attempts["/train/zebra/3.jpg", None] == tries


def test_a_class_that_cannot_be_listed_is_not_dropped(site):
    with (
        http_server(site, lambda path, _: 503 if path.endswith("zebra/") else None) as (url, _),
        pytest.raises(DatasetError, match=r"Cannot list .*zebra.*503"),
    ):
        ImageFolder(f"{url}/train")


def test_a_server_that_ignores_ranges_is_refused(site):
    with http_server(site, lambda *_: "whole") as (url, _):
        with pytest.raises(DatasetError, match=r"a\.zip.*Range"):
            ImageFolder(f"{url}/a.zip")
        with pytest.raises(DatasetError, match=r"b\.zip.*404"):
            ImageFolder(f"{url}/b.zip")


def test_a_download_over_the_limit_is_refused(site):
    with http_server(site) as (url, _), pytest.raises(SampleError, match="max_file_bytes"):
        list(SequentialLoader(ImageList([f"{url}/a.tar"], max_file_bytes=999)))


@pytest.mark.slow
def test_connections_made_before_a_fork_disturb_neither_side(site):
    with http_server(site) as (url, _):
        out = run_script(
            """
            dataset = ImageFolder(sys.argv[1], T.Resize((8, 8)))
            first = frozen(dataset[0])
            wrapped = Computed(len(dataset), dataset.__getitem__)
            for loaded in (dataset, wrapped):
                ours = epochs(loader := DataLoader(loaded, 4, multiprocessing_context="fork"))
                assert frozen(dataset[0]) == first and ours == epochs(SequentialLoader(loaded, 4))
                print(loader.stats().read_from)
            """,
            f"{url}/train",
        )
    assert out.split()[0] == "network"


@pytest.mark.slow
def test_s3_gives_the_local_batches_though_replies_are_cut_short(site, awkward):
    with serving(site, cut_share=0.1) as server:
        options = {"storage_options": server.storage_options}
        for root in ROOTS:
            assert seen(f"{server.url}/{root}", DataLoader, **options) == seen(awkward)
        packs = [ImageFolder(f"{root}/a.zip", augment(), **options) for root in (server.url, site)]
        remote, local = (epochs(DataLoader(pack, 4, "blocks")) for pack in packs)
        assert remote == local and server.replies()[1] > 5


@pytest.mark.slow
def test_a_long_s3_listing_is_retried_page_by_page(tmp_path):
    names = [f"cat/{number:02}.png" for number in range(60)] + [f"{c} +/0.png" for c in "defgh"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with serving(tmp_path, cut_share=0.3, page_size=2) as server:
        dataset = ImageFolder(server.url, storage_options=server.storage_options)
        sent, cut = server.replies()
    assert [path for path, _ in dataset.samples] == [f"{server.url}/{name}" for name in names]
    assert cut > 5 and sent - cut == 3 + 30 + 5  # each page of each folder arrived once


@pytest.mark.slow
def test_s3_names_what_is_missing_or_empty(site):
    with serving(site) as server:
        options = {"storage_options": server.storage_options}
        for name, message in (("none.jpg", "FileNotFoundError"), ("empty.jpg", "it is empty")):
            with pytest.raises(SampleError, match=f"{name}.*{message}"):
                list(SequentialLoader(ImageList([f"{server.url}/{name}"], **options)))
        assert server.replies() == (2, 0)
        for root in ("s3://no-such-bucket/train", f"{server.url}/none", f"{server.url}/none.zip"):
            with pytest.raises(DatasetError, match="FileNotFoundError"):
                ImageFolder(root, **options)


def test_file_systems_that_are_not_async_work_too(site, awkward):
    assert seen(f"file://{site}/train") == seen(f"file://{site}/a.zip") == seen(awkward)


@pytest.mark.slow
def test_without_the_extra_the_message_names_it():
    out = run_script("""
        sys.modules["fsspec"] = None
        try:
            ImageFolder("http://127.0.0.1:1/train")
        except DatasetError as error:
            print(error)
    """)
    assert "shmloader[urls]" in out


def test_a_signature_is_in_no_path_and_changes_no_state(site):
    state = SequentialLoader(ImageFolder(site / "a.zip")).state_dict()
    with http_server(site) as (url, _):
        for query in ("", "?signature=a/b"):
            dataset = ImageFolder(f"{url}/a.zip{query}")
            assert dataset.samples[0] == (f"{url}/a.zip/train/cat/1.jpg", 0)
            assert SequentialLoader(dataset).state_dict() == state
        part = ImageList([f"{dataset.samples[0][0]}?signature=c"])
        assert part.samples == dataset.samples[:1]
        assert part.read(0) == (site / "train/cat/1.jpg").read_bytes()
        part._files.filesystem.close()


@pytest.mark.parametrize("query", ["", "?signature=a/b"])
def test_release_1s_states_and_pickles_of_an_archive_at_a_url_load(site, query):
    with http_server(site) as (url, _):
        dataset = ImageFolder(f"{url}/a.zip{query}")
        other = ImageFolder(f"{url}/a.zip{query}", classes=dataset.classes[::-1])
    old_paths = [path.replace("a.zip", f"a.zip{query}") for path, _ in dataset.samples]
    hashed = [unquote(path.partition("?")[0]) for path in old_paths]
    state = SequentialLoader(dataset).state_dict()
    old = state | {"dataset": describe(dataset, zip(hashed, dataset.targets, strict=True))}
    assert old != state
    SequentialLoader(dataset).load_state_dict(old)
    with pytest.raises(DatasetError, match="another dataset"):
        SequentialLoader(other).load_state_dict(old)

    samples = list(dataset.samples)
    table, stored = dataset._files, importlib.import_module("shmloader.datasets.sources").Members()
    attributes = dict(places=table.filesystem, paths=PathTable(old_paths))
    stored.__setstate__(dict(attributes, _archives=table._containers, _table=table._extents[:, 0]))
    dataset._files = stored  # as from a pickle of release 1
    loaded = pickle.loads(pickle.dumps(dataset))
    assert loaded.samples == samples and SequentialLoader(loaded).state_dict() == state


def test_classes_at_a_url_are_named_as_on_disk(tmp_path):
    for name in ("big cat", "dog", "big cat/@eaDir", "#recycle"):
        (tmp_path / "set" / name).mkdir(parents=True)
        (tmp_path / "set" / name / "1.png").write_bytes(PNG)
    for name in ("big cat", "dog"):
        tar_of(tmp_path / "set" / name, tmp_path / f"{name}.tar")
    with http_server(tmp_path) as (url, _):
        signed = [f"{url}/dog.tar?signature=1", f"{url}/big%20cat.tar?signature=2"]
        for root in (f"{url}/set", f"{url}/*.tar", signed):
            dataset = ImageFolder(root)
            assert (dataset.classes, dataset.targets) == (["big cat", "dog"], [0, 1])


@pytest.mark.parametrize("make", [tar_of, zip_of])
def test_an_archive_that_is_replaced_on_the_server_gives_errors(tmp_path, make):
    for version, names in enumerate([("0/1.bmp", "1/0.bmp"), ("1/0.bmp", "2/1.bmp")]):
        for seed, name in enumerate(names):
            (path := tmp_path / str(version) / name).parent.mkdir(parents=True)
            noise(4, 4, seed + 2 * version).save(path)
    make(tmp_path / "0", tmp_path / "a.bin")
    with http_server(tmp_path) as (url, _):
        dataset = ImageFolder([f"{url}/a.bin"])
        make(tmp_path / "1", tmp_path / "a.bin")
        with pytest.raises(SampleError, match="has changed"):
            epochs(SequentialLoader(dataset))


@pytest.mark.slow
def test_folders_on_a_server_that_link_to_each_other_are_refused(tmp_path):
    for name in "abcdefgh":
        (tmp_path / name).mkdir()
        for other in set("abcdefgh") - {name}:
            (tmp_path / name / other).symlink_to(tmp_path / other)
    with http_server(tmp_path) as (url, attempts), pytest.raises(DatasetError, match="circle"):
        ImageFolder(url)
    assert len(attempts) < 2000


def test_a_signed_url_is_sent_as_it_is(site):
    path = "/train/cat/1.jpg?Signature=ab%2Fcd%2B%3D%7E"
    with http_server(site) as (url, attempts):
        epochs(
            SequentialLoader(ImageList([url + path, f"{url}/train/été/日本.jpg"], None, augment()))
        )
    assert attempts[path, None] == 1


def test_listings_with_no_end_are_refused(tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    with http_server(tmp_path) as (url, _):
        with pytest.raises(DatasetError, match="circle"):
            ImageFolder(url)
        with pytest.raises(DatasetError, match="query"):
            ImageFolder(f"{url}/?token=1")


@pytest.mark.slow
def test_threads_give_the_local_batches_while_other_loaders_on_the_dataset_end(site, awkward):
    with http_server(site, lambda *_: time.sleep(0.01)) as (url, _):
        dataset, batches = ImageFolder(f"{url}/train", augment()), []
        for batch in Threaded(dataset, 4, shuffle=True, read_slots=4, batch_slots=2):
            batches.append(frozen(batch))
            for kind in (Threaded, SequentialLoader):
                with kind(dataset) as other:
                    next(iter(other))
        assert [batches] == seen(awkward)[1]


@pytest.mark.filterwarnings("ignore:.*blocks")
@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.slow
def test_closing_ends_the_requests_that_threads_wait_for(site, shuffle):
    stalling, stalled = threading.Event(), threading.Event()

    def fault(*_):
        return (stalled.set() or "stall") if stalling.is_set() else None

    with http_server(site, fault) as (url, _):
        with Threaded(ImageFolder(f"{url}/a.zip", augment()), 4, shuffle) as loader:
            stalling.set()
            batches = iter(loader)
            assert stalled.wait(20)
        assert batches and not [t for t in threading.enumerate() if "shmloader" in t.name]


@pytest.mark.parametrize("pattern", ["*.tar", "{0..1}.tar?sig=a*{b}/c"])
def test_shards_are_read_from_a_server(tmp_path, pattern):
    for number in range(2):
        tar_with(tmp_path / f"{number}.tar", [("a.cls", b"%d" % number), ("a.png", PNG)])
    with http_server(tmp_path) as (url, _):
        dataset = ImageShards(f"{url}/{pattern}")
        assert dataset.samples == [(f"{url}/{number}.tar/a.png", number) for number in range(2)]
        assert epochs(Threaded(dataset, 2)) == epochs(Threaded(ImageShards(tmp_path / "*.tar"), 2))
        with pytest.raises(DatasetError, match=r"2\.tar\?\*\*\*.*404"):
            len(ImageShards(url + "/{0..2}.tar?sig=secret"))
