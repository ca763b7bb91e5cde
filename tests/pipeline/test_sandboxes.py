"""Hosts that refuse optional calls, limit the address space, or close the standard streams."""

import errno
import fcntl
import os
import platform
import socket

import pytest
from support import Pictures, labels, run_script, with_shm

from shmloader import DataLoader, WorkerError, system
from shmloader.memory.ring import Ring
from shmloader.pipeline.ipc.channel import Channel
from shmloader.pipeline.ipc.messages import Release, StartDecoder

CALLS = {  # their numbers on x86-64 and ARM64
    "madvise": (28, 233),
    "fadvise64": (221, 223),
    "fallocate": (285, 47),
    "memfd_create": (319, 279),
    "prctl": (157, 167),
    "fchmod": (91, 52),
    "getrusage": (98, 165),
    "sched_getaffinity": (204, 123),
    "sched_setscheduler": (144, 119),
}


def refusing(error, *calls):
    """The start of a script in which the kernel answers these calls with `error`."""
    if platform.machine() not in ("x86_64", "aarch64"):
        pytest.skip("the numbers of this CPU's calls are not listed")
    numbers = [CALLS[call][platform.machine() == "aarch64"] for call in calls]
    return f"""
        import ctypes
        rules = [(0x20, 0, 0, 0)]  # load the call's number
        for number in {numbers}:  # if it is this one, return the error
            rules += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 + {error})]
        rules = np.array([*rules, (0x06, 0, 0, 0x7FFF0000)], "u2,u1,u1,u4")  # allow any other
        seccomp = np.array([len(rules), rules.ctypes.data], "u8")
        for values in [(38, 1, 0), (22, 2, seccomp.ctypes.data)]:  # NO_NEW_PRIVS, SET_SECCOMP
            assert not ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*values, 0, 0)))
    """


@pytest.mark.parametrize("error", ["ENOSYS", "EINVAL", "EPERM", "EOPNOTSUPP"])
@pytest.mark.slow
def test_epochs_are_the_same_when_the_kernel_refuses_every_optional_call(tmp_path, error):
    out = run_script(
        refusing(getattr(errno, error), *CALLS)
        + """
        for number, size in enumerate([8, 8, 400, 8]):  # one file is too large for a read slot
            noise(size, size).save(f"{sys.argv[1]}/{number}.png")
        dataset = ImageFolder(sys.argv[1], augment(), classes=["."])
        expected = epochs(SequentialLoader(dataset, 2), 2)
        for options in [{"backend": "thread"}, {"multiprocessing_context": "fork"}]:
            assert epochs(loader := DataLoader(dataset, 2, cache="8MB", **options), 2) == expected
            print(loader.stats().cache_hits)
        assert epochs(DataLoader(dataset, 2)) == expected[:1]
        """,
        tmp_path,
    )
    assert out == "4\n4\n"


@pytest.mark.slow
def test_a_small_dev_shm_is_noticed_without_fallocate():
    source = """
        assert labels(DataLoader(Numbers(12, 1 << 18), 2)) == list(range(12))
    """
    run_script(refusing(errno.ENOSYS, "fallocate") + source, prefix=with_shm("size=1m"))


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.ENOMEM])
def test_a_real_shortage_of_memory_is_an_error_that_names_the_options(monkeypatch, error):
    def refuse(*_):
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(WorkerError, match=f"{os.strerror(error)}.*Lower batch_slots"):
        list(DataLoader(range(4), 2, backend="thread"))


def test_a_cache_that_cannot_be_locked_stays_empty_with_a_warning(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    loader = DataLoader(Pictures(8), 4, cache="1MB", backend="thread")
    with loader, pytest.warns(UserWarning, match="cache takes no more samples.*No locks"):
        assert labels(loader) == labels(loader) == list(range(8))
    assert loader.stats().cache_hits == 0


@pytest.mark.slow
def test_limits_on_the_address_space_and_on_file_sizes_are_named():
    out = run_script("""
        import resource
        def outcome(dataset, **options):
            try:
                epochs(loader := DataLoader(dataset, 4, n_decoders=1, **options), 2)
                print(loader.stats().cache_hits)
            except ShmLoaderError as error:
                print(str(error).strip().splitlines()[-1])
        warnings.showwarning = lambda message, *_: print(message)
        limit = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        outcome(Pictures(8), cache="64GB")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        outcome(Pictures(8), cache="64MB")
    """)
    warning, hits, refusal = out.splitlines()
    assert "cache is limited" in warning and "ulimit -v" in warning and hits == "8"
    assert "Lower cache=" in refusal and "ulimit" in refusal


def test_a_ring_that_cannot_be_mapped_names_the_options():
    fd = system.nameless_memory(1 << 60)
    with pytest.raises(WorkerError, match=r"Cannot map a ring.*batch_slots.*ulimit"):
        Ring(fd, 1, 1 << 60)
    os.close(fd)


@pytest.mark.parametrize(
    ("closed", "options"),
    [
        ((0,), "cache='1MB'"),
        ((0, 1, 2), "cache='1MB'"),
        ((1, 2), "multiprocessing_context='fork'"),
        ((0, 1, 2), "backend='thread'"),
    ],
)
@pytest.mark.slow
def test_closed_standard_streams_never_become_our_descriptors(closed, options):
    run_script(f"""
        class Noisy(Pictures):
            def decode(self, i, data):
                for fd in {closed}:
                    assert os.readlink(f"/proc/self/fd/{{fd}}") == os.devnull
                    os.write(fd, b"a library's log line")
                return super().decode(i, data)
        for fd in {closed}:
            os.close(fd)
        with DataLoader(Noisy(20), 4, {options}) as loader:
            assert labels(loader) == labels(loader) == list(range(20))
    """)


@pytest.mark.slow
def test_a_large_index_reaches_a_fresh_interpreter_when_stdin_is_closed(folder):
    run_script(
        """
        path, label = ImageFolder(sys.argv[1]).samples[0]
        os.close(0)
        with DataLoader(ImageList([path] * 50_000), 4, n_decoders=1) as loader:
            assert len(next(iter(loader))[0]) == 4
        """,
        folder,
    )


@pytest.mark.slow
def test_workers_do_not_share_the_position_of_a_file_that_took_the_place_of_stdin(tmp_path):
    (tmp_path / "data").write_bytes(b"abcd")
    run_script(
        """
        os.close(0)
        assert os.open(sys.argv[1], os.O_RDONLY) == 0
        list(DataLoader(Computed(4, lambda i: os.lseek(0, 3, os.SEEK_SET))))
        assert os.read(0, 4) == b"abcd"
        """,
        tmp_path / "data",
    )


class CrampedSocket(socket.socket):
    """Refuses each descriptor three times, and always if it comes with many bytes."""

    error, tries = 0, 0

    def sendmsg(self, buffers, rights, flags):
        self.tries += bool(rights)
        if rights and (self.tries % 4 or len(buffers[0]) > 32):
            raise OSError(self.error, os.strerror(self.error))
        return super().sendmsg(buffers, rights, flags)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("error", [errno.EMSGSIZE, errno.ENOBUFS])
def test_descriptors_arrive_in_order_through_a_socket_that_has_little_room(error, wait):
    one, other = socket.socketpair()
    cramped = CrampedSocket(fileno=one.detach())
    cramped.error = error
    with Channel(cramped) as sender, Channel(other) as receiver:
        for number in range(20):
            sender.post(StartDecoder(fd := system.nameless_memory(number), number))
            sender.post(Release(number))
            os.close(fd)
        while sender.has_unsent:
            sender.flush(wait=wait)
        received = list(receiver.drain())
    assert received[1::2] == [Release(number) for number in range(20)]
    for number, (fd, worker_id) in enumerate(received[::2]):
        assert os.fstat(fd).st_size == worker_id == number
        os.close(fd)
