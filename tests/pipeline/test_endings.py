"""Every way for a program to end. `script` checks that none of its processes is left."""

import os
import signal

import pytest
from support import run_script, script

contexts = pytest.mark.parametrize("context", ["fork", "spawn"])

LOOP = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dataset = Computed(10**6, lambda i: time.sleep({delay} * (i > 8)) or (np.zeros(999), i))
    loader = DataLoader(dataset, 4, multiprocessing_context={context!r})
    {before}
    for number, _ in enumerate(loader):
        if number == 1:
            print(flush=True)
"""


def loop(context, delay=0.001, before=""):
    return script(LOOP.format(context=context, delay=delay, before=before))


@contexts
@pytest.mark.parametrize("delay", [0.001, 600], ids=["busy", "stuck"])
@pytest.mark.slow
def test_ctrl_c_gives_one_traceback(context, delay):
    with loop(context, delay) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        err = process.communicate(timeout=20)[1]
    assert process.returncode == -signal.SIGINT
    assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n")


@contexts
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_a_loader_works_after_ctrl_c_at_any_moment(context, persistent):
    run_script(f"""
        import random, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("ignore", DeprecationWarning)
        random.seed(0)
        options = dict(persistent_workers={persistent}, multiprocessing_context={context!r})
        with DataLoader(Numbers(300), 4, **options) as loader:
            for _ in range({12 if context == "fork" else 3}):
                timer = threading.Timer(0.02 + random.random() / 8, os.killpg, (0, signal.SIGINT))
                try:
                    timer.start()
                    while True:
                        assert labels(loader) == list(range(300))
                except KeyboardInterrupt as error:
                    kept = error  # as a notebook keeps the traceback
                timer.join()
                assert labels(loader) == list(range(300))
        assert not workers()
    """)


@pytest.mark.slow
def test_ctrl_c_during_the_clean_up_after_a_break_is_not_lost():
    out = run_script("""
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def peek():  # returning drops the iterator and then the batch: two clean-ups in a row
            for batch in DataLoader(Computed(9, lambda i: time.sleep(600 * i) or np.zeros(9))):
                time.sleep(0.1)  # so that a decoder is stuck, and the clean-up takes a while
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                return
        try:
            peek()
            for _ in range(500):
                time.sleep(0.01)
        except KeyboardInterrupt:
            print("interrupted", workers())
    """)
    assert out == "interrupted []\n"


@contexts
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.slow
def test_a_signal_to_the_group_runs_only_the_trainers_handler(context, name):
    out = run_script(f"""
        signal.signal(signal.{name}, lambda *_: print("checkpoint", flush=True))
        loader = DataLoader(Numbers(400), 4, multiprocessing_context={context!r})
        batches = iter(loader)
        os.killpg(0, signal.{name})  # while the workers start
        seen = [next(batches)]
        before = set(workers())
        os.killpg(0, signal.{name})
        seen += [next(batches) for _ in range(50)]
        assert before <= set(workers())
        assert labels([*seen, *batches]) == list(range(400))
    """)
    assert out == "checkpoint\n" * 2


@pytest.mark.parametrize("handler", ["sys.exit(0)", "loader.close() or sys.exit(0)"])
@pytest.mark.slow
def test_a_sigterm_handler_may_end_the_program(handler):
    with loop("fork", before=f"signal.signal(signal.SIGTERM, lambda *_: {handler})") as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert (process.communicate(timeout=20)[1], process.returncode) == ("", 0)


@contexts
@pytest.mark.parametrize("delay", [0.001, 600], ids=["busy", "stuck"])
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL), (os.killpg, signal.SIGTERM)],
    ids=["SIGKILL", "group SIGKILL", "group SIGTERM"],
)
@pytest.mark.slow
def test_a_killed_trainer_leaves_nothing(context, delay, send, number):
    with loop(context, delay) as process:
        process.stdout.readline()
        send(process.pid, number)
        assert (process.communicate(timeout=20)[1], process.returncode) == ("", -number)


@pytest.mark.slow
def test_workers_end_with_the_trainer_even_if_a_later_fork_holds_its_sockets():
    with script("""
        warnings.simplefilter("ignore", DeprecationWarning)
        batches = iter(DataLoader(Numbers(999)))
        next(batches)
        started = workers()
        if not os.fork():
            print(flush=True)
            wait_until(lambda: not any(map(is_alive, started)))
            print("gone", flush=True)
            os._exit(0)
        time.sleep(600)
    """) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=30) == ("gone\n", "")


# Not in an exit handler of the script's own, which would run before shmloader's.
CHECK = "atexit._run_exitfuncs(); assert all((rows == i[:, None]).all() for rows, i in held)"


@contexts
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", pytest.param(CHECK, id="check")])
@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.slow
def test_exit_with_a_live_iterator_and_a_held_batch(context, ending, taken):
    run_script(f"""
        import atexit
        batches = iter(DataLoader(Numbers(999), 4, multiprocessing_context={context!r}))
        held = [next(batches) for _ in range({taken})]
        {ending}
    """)


@contexts
@pytest.mark.slow
def test_a_program_that_ignores_sigchld_and_dies_of_sigpipe(context):
    run_script(f"""
        import socket
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        socket.setdefaulttimeout(0.001)
        loader = DataLoader(Numbers(99), 4, multiprocessing_context={context!r})
        assert labels(loader) == list(range(99))
    """)


@contexts
@pytest.mark.slow
def test_a_program_that_a_dataset_started_ends_with_the_workers(context):
    run_script(f"""
        import subprocess
        warnings.simplefilter("default", ResourceWarning)  # and the workers leave no socket open
        dataset = Computed(2, lambda i: subprocess.call(["sleep", "600"]))
        with DataLoader(dataset, multiprocessing_context={context!r}) as loader:
            batches = iter(loader)
            wait_until(lambda: "sleep" in [process.name() for process in workers()])
            started = workers()
        assert not any(map(is_alive, started))
    """)


@pytest.mark.slow
def test_a_datasets_own_alarm_still_rings():
    out = run_script("""
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        def sample(i):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            time.sleep(20)
        try:
            list(DataLoader(Computed(1, sample)))
        except SampleError as error:
            print(error)
    """)
    assert "ZeroDivisionError" in out


@pytest.mark.parametrize("is_stopped", [False, True], ids=["slow children", "SIGSTOP"])
@pytest.mark.slow
def test_a_supervisor_that_is_late_in_reaping_its_children_leaves_no_zombie(is_stopped):
    """Forks of a large heap are slow to exit. A short timeout stands in for that heap."""
    run_script(f"""
        from shmloader import system
        from shmloader.pipeline.backends import processes
        processes._STOP_TIMEOUT = 0.01
        system.adopt_orphans()  # as the first process of a container does
        with DataLoader(Computed(9, lambda i: time.sleep(600 * i) or i)) as loader:
            next(batches := iter(loader))
            if {is_stopped}:
                psutil.Process().children()[0].suspend()
        assert not workers()
    """)
