"""How a program with backend="thread" ends: Ctrl-C, exit, fork, and running out of resources."""

import signal

import pytest
from support import run_script, script


@pytest.mark.parametrize("delay", [0.001, 600], ids=["busy", "stuck"])
@pytest.mark.slow
def test_ctrl_c_gives_one_traceback(delay):
    with script(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = Computed(10**6, lambda i: time.sleep({delay} * (i > 8)) or (np.zeros(999), i))
        for number, _ in enumerate(Threaded(dataset, 4)):
            if number == 1:
                print(flush=True)
    """) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=20)[1]
    assert process.returncode == -signal.SIGINT
    assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_a_loader_works_after_ctrl_c_at_any_moment(persistent):
    run_script(f"""
        import random, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        random.seed(0)
        with Threaded(Numbers(300), 4, persistent_workers={persistent}) as loader:
            for _ in range(20):
                timer = threading.Timer(0.02 + random.random() / 20, os.killpg, (0, signal.SIGINT))
                try:
                    timer.start()
                    while True:
                        assert labels(loader) == list(range(300))
                except KeyboardInterrupt as error:
                    kept = error
                timer.join()
                assert labels(loader) == list(range(300))
        assert threading.active_count() == 1
    """)


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.slow
def test_exit_with_a_live_iterator_and_a_held_batch(folder, taken):
    run_script(
        f"""
        batches = iter(Threaded(ImageFolder(sys.argv[1], augment()), persistent_workers=True))
        held = [next(batches) for _ in range({taken})]
        """,
        folder,
    )


@pytest.mark.slow
def test_a_fork_of_the_program_gets_threads_of_its_own():
    run_script("""
        warnings.simplefilter("ignore", DeprecationWarning)
        with Threaded(Pictures(99), 4, persistent_workers=True, cache="1MB") as loader:
            assert labels(loader) == list(range(99))
            if not (child := os.fork()):
                os._exit(labels(loader) != list(range(99)))
            assert labels(DataLoader(Numbers(9))) == list(range(9))
            assert os.waitpid(child, 0)[1] == 0 and labels(loader) == list(range(99))
    """)


@pytest.mark.parametrize("option", ["n_decoders", "n_readers"])
@pytest.mark.parametrize("shortage", ["threads", "descriptors"])
@pytest.mark.slow
def test_running_out_of_threads_or_descriptors_is_a_clear_error(option, shortage):
    out = run_script(f"""
        import resource, threading
        start = threading.Thread.start
        def start_few(thread):
            if threading.active_count() > 12:
                raise RuntimeError("can't start new thread")
            start(thread)
        before = resources()
        if {shortage == "threads"}:
            threading.Thread.start = start_few
        else:
            resource.setrlimit(resource.RLIMIT_NOFILE, (14 if {option == "n_readers"} else 40,) * 2)
        try:
            list(Threaded(Numbers(99), {option}=50))
        except WorkerError as error:
            print(error)
        assert resources() == before
    """)
    assert ("can't start new thread" if shortage == "threads" else "many open files") in out
