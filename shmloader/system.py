"""The machine's limits, and every Linux-only call. Other systems and gVisor work without those."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import math
import mmap
import os
import resource
import signal
import socket
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .ranks import local_ranks

LINUX = sys.platform == "linux"
NO_SIGPIPE = socket.MSG_NOSIGNAL if LINUX else 0

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _MFD_CLOEXEC = 1, 36, 1
_MAP_FIXED, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 0x10, -1, -3
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
_HUGE_PAGE = mmap.PAGESIZE**2 // 8  # what one page of 8-byte page table entries covers

# How a kernel, a file system or a seccomp filter says that it does not offer a call.
_UNSUPPORTED = {errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EOPNOTSUPP}

_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def cpu_share(root: Path = Path("/")) -> int:
    """Return how many CPUs this process should use.

    The launcher's CPUs and the cgroup quota are divided among the ranks on this machine. This
    process's own affinity is not divided again, because the rank may be pinned to its share.
    """
    own, launchers = cpus_before_openmp() or _affinity(0), _affinity(os.getppid())
    # Lightning's first rank is the launcher of the others, and may be pinned itself.
    shared: float = len(launchers) if own <= launchers else os.cpu_count() or 1
    for folder in _cgroups("cpu", root):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            shared = min(shared, int(words[0]) / int(words[1]))
    return min(len(own), math.ceil(shared / local_ranks()))


def _affinity(pid: int) -> set[int]:
    """Return the CPUs on which a process may run."""
    with suppress(OSError, OverflowError):  # Python turns EINVAL into OverflowError
        if LINUX:
            return set(os.sched_getaffinity(pid))
    return set(range(os.cpu_count() or 1))


def cpus_before_openmp() -> frozenset[int]:
    """Return the job's CPUs if OpenMP has pinned this thread to a few of them, or else none.

    With a setting such as OMP_PROC_BIND, it pins the main thread to the first of its places. All
    threads and processes that start later inherit that.
    """
    if not (LINUX and any(map(os.environ.get, _OPENMP_BINDING))):
        return frozenset()
    import threadpoolctl

    own, cpus = _affinity(0), set[int]()
    for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        if own in (places := _openmp_places(ctypes.CDLL(library.filepath)))[:1]:
            cpus.update(*places)
    return frozenset(cpus)


def _openmp_places(openmp: ctypes.CDLL) -> list[set[int]]:
    places = []
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def use_cpus(cpus: frozenset[int]) -> None:
    """Let this thread, and all that it starts, run on these CPUs. With none, nothing changes."""
    with suppress(OSError):
        if LINUX and cpus:
            os.sched_setaffinity(0, cpus)


def free_address_space() -> float:
    """Return how many more bytes `ulimit -v` lets this process map. It may be infinite."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    pages, *_ = _words(Path("/proc/self"), "statm") or ["0"]
    return max(0, limit - int(pages) * mmap.PAGESIZE)


def available_memory(root: Path = Path("/")) -> int:
    """Return how many bytes can be allocated without swapping or exceeding a cgroup's limit."""
    if "MemAvailable:" in (words := _words(root / "proc", "meminfo")):
        available = 1024 * int(words[words.index("MemAvailable:") + 1])
    else:
        import psutil  # slow to import

        available = psutil.virtual_memory().available
    for folder in _cgroups("memory", root):
        words = _words(folder, "memory.stat")
        counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        # Above memory.high, the kernel throttles the group. In v1, a parent may be out of sight.
        given = _words(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [int(word) for word in given if word.isdigit()]
        limits += filter(None, [counts.get("hierarchical_memory_limit")])
        usage = _words(folder, "memory.current", "memory.usage_in_bytes")
        if limits and usage:
            # Cached files count as usage, but the kernel drops them when memory is needed.
            cached = sum(
                counts.get(f"total_{name}", counts.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            available = min(available, min(limits) - int(usage[0]) + cached)
    return max(0, available)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the cgroup folders that may limit this process.

    The parents are included. A container sees its own group at the mount point.
    """
    for line in _words(root / "proc/self", "cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if group and (not controllers or controller in controllers.split(",")):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (path, *path.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Return the words in these files. Files that cannot be read are skipped."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return words


def die_with_parent() -> None:
    """Ask for SIGKILL when the parent's *thread* ends. The parent must have only one thread."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def fill_standard_descriptors() -> None:
    """Open /dev/null in place of a closed stdin, stdout or stderr. Call it before opening others.

    Otherwise our next descriptor would take that number, and a `print` would write to it. Moving
    ours to higher numbers would not do, because `mmap` makes a descriptor that we cannot reach.
    """
    with suppress(OSError):
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)


def unshare_read_positions() -> None:
    """After a fork, give this process its own position in each file that is open for reading.

    Otherwise one worker could seek between another's seek and read, which then gets wrong bytes.
    """
    for fd in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with suppress(OSError):  # the listing's own descriptor, or a file we may no longer open
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(fd).st_mode):
                with open(os.open(f"/proc/self/fd/{fd}", flags), "rb", 0) as copy:
                    copy.seek(os.lseek(fd, 0, os.SEEK_CUR))
                    os.dup2(copy.fileno(), fd, os.get_inheritable(fd))


def mapped_files() -> list[tuple[int, int, int, str]]:
    """Return the first and last address, the offset and the path of each read-only file mapping."""
    found = []
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, access, offset, _, _, *path = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
            # A file that was deleted or replaced has " (deleted)" after its path.
            if access.startswith("r--") and path and os.path.isfile(path[0]):
                first, last = (int(address, 16) for address in span.split("-"))
                found.append((first, last, int(offset, 16), path[0]))
    return found


def will_read(fd: int, start: int = 0, length: int = 0) -> None:
    """Have the kernel start to read this part of a file, or as much of it as it reads ahead."""
    with suppress(OSError):
        if LINUX:
            os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)


def wake_gently() -> None:
    """Lower this thread's scheduling class, so that it does not preempt a decoder on waking."""
    with suppress(OSError):
        if LINUX and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def disk_bytes() -> int:
    """Return how many bytes this process has read from disk, not counting the page cache."""
    try:
        return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    except (OSError, ValueError):  # Python turns EINVAL into ValueError
        return 0


def bytes_read() -> int:
    """Return how many bytes this thread has read through system calls, or 0 if that is unknown."""
    return int(words[1]) if (words := _words(Path("/proc/thread-self"), "io")) else 0


def sleeps() -> int:
    """Return how often this thread has given up its CPU to wait for something."""
    with suppress(OSError, ValueError):
        if LINUX:
            return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return 0


@contextmanager
def machine_lock(name: str) -> Iterator[bool]:
    """Try to hold a lock within this block. It gives False only if another process has that lock.

    The lock is the name of an abstract socket, so it needs no file and ends with its process.
    """
    with ExitStack() as held:
        is_taken = False
        try:
            if LINUX:
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0{name}")
        except OSError as error:
            is_taken = error.errno == errno.EADDRINUSE
        yield not is_taken


def has_gil() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()


class BlockedClock:
    """Measures the time in which the thread that made it neither runs nor waits for a CPU."""

    def __init__(self) -> None:
        self._fd: int | None = None
        if len(_words(Path("/proc/thread-self"), "schedstat")) > 1:
            with suppress(OSError):
                self._fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def nanoseconds(self) -> int:
        """Return the clock's value. Only the difference between two values has a meaning."""
        queued = 0 if self._fd is None else int(os.pread(self._fd, 100, 0).split()[1])
        return time.monotonic_ns() - time.thread_time_ns() - queued

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


def nameless_memory(size: int) -> int:
    """Return a descriptor for a sparse file in memory. The size of /dev/shm does not limit it."""
    fill_standard_descriptors()
    if (fd := _memory_file()) is None:
        import tempfile  # slow to import

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        with suppress(OSError):  # it has no name by which others could open it
            os.fchmod(fd, 0o600)
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _memory_file() -> int | None:
    """Return a descriptor from memfd_create, or None if the system does not offer that call."""
    if not LINUX:
        return None
    # Not os.memfd_create, which conda's builds of Python lack.
    if not hasattr(libc := ctypes.CDLL(None, use_errno=True), "memfd_create"):
        return None
    if (fd := int(libc.memfd_create(b"shmloader", _MFD_CLOEXEC))) >= 0:
        return fd
    if (number := ctypes.get_errno()) in _UNSUPPORTED:
        return None
    raise OSError(number, os.strerror(number))


def free_shared_memory() -> int | None:
    """Return the free bytes in /dev/shm, or None if there is no such folder."""
    if not os.path.isdir("/dev/shm"):
        return None
    status = os.statvfs("/dev/shm")
    return status.f_bavail * status.f_frsize


def reserve(fd: int, start: int, size: int) -> None:
    """Allocate an unused part of a file, so that a shortage raises here and is no SIGBUS later."""
    try:
        if LINUX:
            os.posix_fallocate(fd, start, size)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        zeros, done = memoryview(bytes(1 << 20)), 0
        while done < size:
            done += os.pwrite(fd, zeros[: size - done], start + done)


def use_huge_pages(fd: int, start: int, size: int) -> None:
    """Try to give an unused part of a file in memory huge pages, which are quick to make and free.

    With `map_pages`, that saves about 65 ms of CPU time for each slot of 38 MB.
    MADV_COLLAPSE (Linux 6.1) needs no privilege or setting. It does need one small page within each
    huge page, and a mapping whose address is aligned to a huge page.
    """
    offsets = range(start + -start % _HUGE_PAGE, start + size - _HUGE_PAGE + 1, _HUGE_PAGE)
    if not (LINUX and offsets):
        return
    size = len(offsets) * _HUGE_PAGE
    with suppress(OSError), mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE) as space:
        for offset in offsets:
            os.pwrite(fd, b"\0", offset)
        address = ctypes.addressof(ctypes.c_char.from_buffer(space))
        skipped = -address % _HUGE_PAGE
        _map_at(address + skipped, size, mmap.MAP_SHARED, fd, offsets[0])
        place = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size)
        ctypes.CDLL(None).madvise(*place, _MADV_COLLAPSE)  # `space.madvise` would hold the GIL


def map_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Map reserved pages with one call (Linux 5.14), which saves a page fault for each."""
    with suppress(OSError):
        if LINUX:  # shared memory is then writable too, and this is quicker than POPULATE_WRITE
            mapping.madvise(_MADV_POPULATE_READ, start, length)


def release_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Give part of a shared mapping back to the system, for every process that maps it.

    If the kernel refuses, the pages are freed when the last of those processes unmaps them.
    """
    with suppress(OSError):
        if LINUX:
            mapping.madvise(mmap.MADV_REMOVE, start, length)


def make_private(address: int, length: int) -> None:
    """Replace shared pages, from the start of one, by a copy that only this process has."""
    contents = ctypes.string_at(address, length)
    _map_at(address, length, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    ctypes.memmove(address, contents, length)


def _map_at(address: int, length: int, flags: int, fd: int = -1, offset: int = 0) -> None:
    """Replace what is mapped at this address by a new, writable mapping."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    access = mmap.PROT_READ | mmap.PROT_WRITE
    place = ctypes.c_void_p(address), ctypes.c_size_t(length)
    if libc.mmap(*place, access, flags | _MAP_FIXED, fd, ctypes.c_long(offset)) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it maps each anew, and every page then faults."""
    is_wanted = "MALLOC_MMAP_THRESHOLD_" not in os.environ  # a user's own setting stays
    if LINUX and is_wanted and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def return_freed_memory() -> None:
    """Have glibc give its free blocks back to the system."""
    if LINUX and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
