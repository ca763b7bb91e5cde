"""Work that never ends is given up or reported, wherever it waits."""

import pytest
from support import run_script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stalled", [0, 2])
def test_a_timeout_in_threads_covers_an_array_that_loads_lazily(stalled):
    out = run_script(f"""
        import threading
        warnings.simplefilter("ignore")
        class Lazy:
            def __init__(self, i):
                self.i = i
            def __array__(self, *_, **__):
                threading.Event().wait(None if self.i == {stalled} else 0)
                return np.array(self.i)
        loader = Threaded(Computed(4, Lazy), 4, sample_timeout=0.3, on_error="skip", max_errors=1)
        print(*next(iter(loader)), "without", loader.errors[0].index)
    """)
    assert out == " ".join(map(str, sorted({0, 1, 2, 3} - {stalled}))) + f" without {stalled}\n"


def test_workers_that_never_start_are_reported():
    out = run_script("""
        from shmloader.pipeline import pipeline
        pipeline.NOTICE_AFTER = 0.3
        warnings.simplefilter("error")
        os.register_at_fork(after_in_child=lambda: time.sleep(60))
        try:
            list(DataLoader(Numbers(4), multiprocessing_context="fork"))
        except UserWarning as warning:
            print(warning)
    """)
    assert "The workers have not started after 0.3 s" in out
