"""Small containers, quotas and ordinary users."""

import multiprocessing
import os
import stat
import sys
from types import SimpleNamespace

import pytest
from support import Computed, Numbers, descriptors, labels, run_script, with_shm, workers

from shmloader import DataLoader, OptionError, system


@pytest.mark.parametrize("options", ["size=64m", "ro"])
@pytest.mark.slow
def test_batches_of_154_mb_with_a_small_or_read_only_dev_shm(folder, options):
    out = run_script(
        """
        paths = [path for path, _ in ImageFolder(sys.argv[1]).samples] * 40
        dataset = ImageList(paths, transform=augment(224))
        for ours, expected in zip(DataLoader(dataset, 256), SequentialLoader(dataset, 256)):
            assert is_shared(ours[0]) and np.array_equal(ours[0], expected[0])
            print(ours[0].nbytes // 10**6, os.listdir("/dev/shm"))
        """,
        folder,
        prefix=with_shm(options),
    )
    assert out.startswith("154 []\n" * 3)


@pytest.mark.parametrize("option", ["batch_slots", "read_slots"])
def test_a_ring_that_cannot_fit_is_refused_with_its_size_and_the_option(option):
    with pytest.raises(OptionError, match=rf"needs [\d,]{{17,}} bytes.*available\. Lower {option}"):
        next(iter(DataLoader(Numbers(9), **{option: 10**10})))
    assert not workers()


@pytest.mark.parametrize(
    ("context", "used"),
    [
        ("forkserver", "spawn"),
        (multiprocessing.get_context("forkserver"), "spawn"),
        (multiprocessing.get_context("fork"), "fork"),
    ],
)
@pytest.mark.slow
def test_every_start_method_is_taken_by_name_or_as_a_context(context, used):
    loader = DataLoader(Numbers(9), 4, multiprocessing_context=context)
    assert labels(loader) == list(range(9))
    assert loader.stats().parameters["multiprocessing_context"] == used


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "2", "cpu/cpu.cfs_period_us": "1"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_cpu_share_follows_the_cgroup_quota(tmp_path, monkeypatch, groups, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    machine(tmp_path / "sys/fs/cgroup", files)
    assert system.cpu_share(machine(tmp_path, {"proc/self/cgroup": groups})) == cpus
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert system.cpu_share(tmp_path) == -(-cpus // 4)


@pytest.mark.parametrize(
    ("own", "launchers", "cpus"),
    [
        (range(16), range(16), 4),
        (range(4), range(16), 4),  # pinned to its own CPUs
        (range(8), range(16), 4),  # pinned to a socket, with one other rank
        (range(2), range(16), 2),
        (range(8), range(8), 2),  # the whole job has half of the machine
        (range(4, 8), range(4), 4),  # started by the first rank, which is pinned too
    ],
)
def test_one_of_four_ranks_gets_its_share_of_16_cpus(tmp_path, monkeypatch, own, launchers, cpus):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: launchers if pid else own)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert system.cpu_share(tmp_path) == cpus


@pytest.mark.parametrize(
    ("variables", "gpus", "local_ranks"),
    [
        ("LOCAL_WORLD_SIZE=2 WORLD_SIZE=16", 8, 2),
        ("LOCAL_WORLD_SIZE=1 WORLD_SIZE=16", 8, 1),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 WORLD_SIZE=16", 0, 4),
        ("MPI_LOCALNRANKS=2", 0, 2),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3", 0, 4),
        ("SLURM_NTASKS_PER_NODE=8", 0, 1),  # a batch script that does not call srun
        ("SLURM_STEP_TASKS_PER_NODE=1(x4) WORLD_SIZE=16 MASTER_ADDR=node1", 4, 4),
        ("WORLD_SIZE=4 MASTER_ADDR=127.0.0.1", 1, 4),
        ("WORLD_SIZE=2 MASTER_ADDR=node1", 8, 2),
        ("WORLD_SIZE=64 MASTER_ADDR=node1", 0, 1),
        ("WORLD_SIZE=64", 8, 8),
        ("LOCAL_WORLD_SIZE=auto WORLD_SIZE=", 0, 1),
    ],
)
def test_the_ranks_on_this_machine_share_it(tmp_path, monkeypatch, variables, gpus, local_ranks):
    cuda = SimpleNamespace(is_initialized=lambda: gpus > 0, device_count=lambda: gpus)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert system.cpu_share(tmp_path) == 16 // local_ranks


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "usage"),
    [
        ("0::/job", "job", "memory.max", "memory.current"),
        ("0::/job", "job", "memory.high", "memory.current"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes"),
        ("4:memory:/job", "memory/job", "hierarchical_memory_limit", "memory.usage_in_bytes"),
    ],
)
def test_available_memory_follows_the_cgroup_limit(tmp_path, groups, folder, limit, usage):
    files = {
        "memory.max": "max" if "high" in limit else "5000",
        usage: "900",
        "memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
    }
    if limit.startswith("memory."):
        files[limit] = "1000"
    else:
        files["memory.stat"] += f"\n{limit} 1000"
    machine(tmp_path / "sys/fs/cgroup" / folder, files)
    assert system.available_memory(machine(tmp_path, {"proc/self/cgroup": groups})) == 400


@pytest.mark.slow
def test_the_default_number_of_decoders_follows_affinity():
    out = run_script("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for _ in DataLoader(Numbers(99)):
            print(len(workers()))
            break
    """)
    assert out == "3\n"  # with the supervisor and the feeder


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_a_decoder_runs_blas_in_one_thread(context):
    def threads(i):
        import numpy
        import threadpoolctl

        numpy.ones((300, 300)) @ numpy.ones((300, 300))
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return max([*pools, int(os.environ["OMP_NUM_THREADS"])])

    before = dict(os.environ)
    [batch] = DataLoader(Computed(4, threads), 4, multiprocessing_context=context)
    assert batch.tolist() == [1] * 4 and os.environ == before


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test is run by an ordinary user")
@pytest.mark.slow
def test_an_ordinary_user_can_run_it():
    run_script("""
        import multiprocessing.popen_fork, threadpoolctl  # while their files are readable
        import shmloader.hooks.registry, shmloader.pipeline.backends.supervisor
        os.setgid(65534)
        os.setuid(65534)
        assert labels(DataLoader(Numbers(99), 4)) == list(range(99))
    """)


def test_shared_memory_is_for_its_owner_alone():
    batches = iter(DataLoader(Numbers(99)))
    next(batches)
    rings = [
        f"/proc/{pid}/fd/{fd}"
        for pid in [os.getpid(), *(process.pid for process in workers())]
        for fd, name in descriptors(pid)
        if "/dev/shm/" in name or "memfd:" in name
    ]
    assert {stat.S_IMODE(os.stat(ring).st_mode) for ring in rings} == {0o600}
    fd = system.nameless_memory(1)
    assert stat.S_IMODE(os.fstat(fd).st_mode) == 0o600
    os.close(fd)


@pytest.mark.slow
def test_running_out_of_descriptors_is_a_clear_error():
    out = run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        try:
            list(DataLoader(Numbers(99), n_decoders=50))
        except WorkerError as error:
            print(error)
    """)
    assert "many open files" in out


def test_nameless_memory_is_not_on_a_disk_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda's builds do
    fd = system.nameless_memory(1)
    name, inheritable = os.readlink(f"/proc/self/fd/{fd}"), os.get_inheritable(fd)
    os.close(fd)
    assert name.startswith("/memfd:") and not inheritable
