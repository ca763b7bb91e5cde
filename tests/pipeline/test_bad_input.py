import pickle
import shutil
import threading

import pytest
from support import Computed, Numbers, Threaded, augment, labels, run_script, workers

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader import transforms as T

both = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"batch_size": None},
        {"batch_size": True},
        {"shuffle": "no"},
        {"seed": None},
        {"on_error": "ignore"},
        {"max_errors": 1.5},
        {"max_errors": -1},
        {"sample_timeout": 0},
        {"sample_timeout": float("nan")},
        {"n_readers": 0},
        {"n_decoders": -1},
        {"read_slots": 0},
        {"batch_slots": "4"},
        {"multiprocessing_context": "vfork"},
    ],
    ids=str,
)
def test_a_nonsensical_option_is_named(option):
    with pytest.raises(OptionError, match=next(iter(option))):
        DataLoader(Numbers(4), **option)


@both
@pytest.mark.parametrize(
    ("dataset", "message"),
    [("data/train", "ImageFolder"), (iter([1]), "__len__"), ({1, 2}, "__getitem__")],
)
def test_what_is_no_dataset_is_refused(kind, dataset, message):
    with pytest.raises(DatasetError, match=message):
        kind(dataset)


@both
@pytest.mark.slow
def test_images_of_different_sizes_need_a_resize(kind, folder):
    with pytest.raises(
        SampleError, match=r"03\.jpg.*shape \(84, 49, 3\).*00\.png.*\(90, 40, 3\).*Resize"
    ):
        list(kind(ImageFolder(folder), 4))


def test_the_part_of_a_dataset_that_cannot_be_sent_is_named(folder):
    class Locked:
        def __init__(self):
            self.lock = threading.Lock()

        def __call__(self, image):
            return image

    dataset = ImageFolder(folder, T.Compose([T.Resize((4, 4)), Locked()]))
    with pytest.raises(DatasetError, match=r"dataset\.transform\.transforms\[1\]\.lock.*fork"):
        iter(DataLoader(dataset, multiprocessing_context="spawn"))
    assert len(labels(DataLoader(dataset, 8))) == 23


def test_a_dataset_that_cannot_be_unpickled_says_why():
    class Brittle(Numbers):
        def __setstate__(self, state):
            raise RuntimeError("no such licence")

    with pytest.raises(DatasetError, match=r"(?s)unpickled.*no such licence"):
        list(DataLoader(Brittle(4), multiprocessing_context="spawn"))


@both
@pytest.mark.parametrize("index", [0, 13, 22])
@pytest.mark.parametrize("damage", ["missing", "empty", "html", "cut off"])
@pytest.mark.slow
def test_a_bad_file_raises_at_its_place_in_the_order(kind, folder, tmp_path, damage, index):
    dataset = ImageFolder(shutil.copytree(folder, tmp_path / "copy"), augment())
    path = tmp_path / dataset.samples[index][0]
    contents = {"empty": b"", "html": b"<html>", "cut off": path.read_bytes()[:-200]}
    path.unlink() if damage == "missing" else path.write_bytes(contents[damage])
    options = {"multiprocessing_context": "fork"} if kind is DataLoader else {}
    batches = iter(kind(dataset, 4, **options))
    for _ in range(index // 4):
        next(batches)
    with pytest.raises(SampleError) as caught:
        next(batches)
    error = caught.value
    assert (error.index, error.path) == (index, str(path))
    assert str(path) in str(error) and "Traceback" in str(error.__cause__)
    assert not workers()
    assert pickle.loads(pickle.dumps(error)).path == str(path)


@both
def test_an_iterator_goes_on_after_a_bad_samples_batch(kind):
    batches = iter(kind(Computed(6, lambda i: (i, i // (i != 2))), 2))
    next(batches)
    with pytest.raises(SampleError, match="ZeroDivisionError"):
        next(batches)
    assert labels(batches) == [4, 5]


@both
@pytest.mark.parametrize("error", [StopIteration, EOFError, IndexError])
def test_no_exception_from_a_dataset_is_mistaken_for_the_end(kind, error):
    def sample(i):
        raise error

    with pytest.raises(SampleError, match=error.__name__):
        list(kind(Computed(3, sample)))


@both
def test_read_must_return_bytes(kind):
    class Text(Numbers):
        def read(self, i):
            return "text"

    with pytest.raises(SampleError, match="must return bytes, not str"):
        list(kind(Text(3)))


def test_an_object_that_cannot_be_sent_back_is_its_samples_error():
    with pytest.raises(SampleError, match="pickle"):
        list(DataLoader(Computed(3, lambda i: threading.Lock())))


@pytest.mark.parametrize(
    ("method", "victim", "named"),
    [
        ("decode", "os.getpid()", "decoder"),
        ("read", "os.getpid()", "feeder"),
        ("decode", "os.getppid()", "parent process"),
    ],
)
@pytest.mark.slow
def test_a_dead_worker_is_an_error(method, victim, named):
    out = run_script(f"""
        class Fatal(Numbers):
            def {method}(self, i, *data):
                if i == 30:
                    os.kill({victim}, signal.SIGKILL)
                    time.sleep(60)
                return super().{method}(i, *data)
        try:
            list(DataLoader(Fatal(100), 4))
        except ShmLoaderError as error:
            print(error)
        assert not workers()
    """)
    assert named in out and "SIGKILL" in out


@both
def test_a_file_is_named_through_a_wrapper(kind, tmp_path):
    (tmp_path / "bad.jpg").touch()
    inner = ImageFolder(tmp_path)
    with pytest.raises(SampleError, match=r"bad\.jpg") as caught:
        list(kind(Computed(1, lambda i: inner[i])))
    assert caught.value.path == str(tmp_path / "bad.jpg")


@both
def test_going_on_after_an_error_keeps_the_epochs_layout(kind):
    batches = iter(kind(Computed(6, lambda i: [1 // (i != 1)] * (1 + (i == 2))), 2))
    for index in (1, 2):
        with pytest.raises(SampleError) as caught:
            next(batches)
        assert caught.value.index == index
    assert len(list(batches)) == 1


class Unpicklable(Exception):
    def __init__(self, one, two):
        super().__init__(one)


def test_an_object_that_cannot_be_unpickled_is_its_samples_error():
    with pytest.raises(SampleError, match="sample 2: TypeError"):
        list(DataLoader(Computed(3, lambda i: Unpicklable(1, 2) if i == 2 else "fine"), 3))
