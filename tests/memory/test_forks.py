"""Promise 4 in a forked child: a batch that it has inherited keeps its values."""

import pytest
from support import run_script

pytestmark = pytest.mark.slow

SAVER = """
import multiprocessing
warnings.simplefilter("ignore", DeprecationWarning)
forking, savers = multiprocessing.get_context("fork"), []
has_ended = forking.Event()

def save_later(rows, expected):
    def save():
        has_ended.wait()
        assert (np.asarray(rows) == expected).all()
    savers.append(forking.Process(target=save))
    savers[-1].start()

def check():
    has_ended.set()
    assert [saver.join() or saver.exitcode for saver in savers] == [0] * len(savers)

samples = [np.full(9000, index // 4) for index in range(128)]
"""


@pytest.mark.parametrize("options", ["", "backend='thread'", "persistent_workers=True"])
def test_a_fork_keeps_its_batch_while_the_loop_goes_on_and_after_it(options):
    run_script(f"""{SAVER}
with DataLoader(samples, 4, {options}) as loader:
    for step, rows in enumerate(loader):
        assert (rows == step).all()
        if step < 6:  # more than the ring has slots
            save_later(rows, step)
check()
has_ended.clear()
for rows in DataLoader(samples, 4):
    pass
save_later(rows, 31)
del rows
check()
""")


def test_the_slot_is_used_again_once_the_fork_has_ended():
    run_script(f"""{SAVER}
batches = iter(DataLoader(samples, 4, batch_slots=3))
for step in range(3):
    save_later(next(batches), step)
assert not is_shared(next(batches))
check()
assert all(map(is_shared, list(zip(batches))[1])) and len(descriptors()) < 20
""")


def test_a_fork_that_closes_its_descriptors_keeps_its_batch():
    run_script(f"""{SAVER}
for step, rows in enumerate(DataLoader(samples, 4)):
    if step == 1:
        savers.append(forking.Process(
            target=lambda: (os.closerange(3, 999), has_ended.wait(), os._exit(int(rows.max()) - 1))
        ))
        savers[0].start()
        time.sleep(0.2)
del rows
check()
""")


def test_ended_forks_leave_no_descriptors_beside_one_that_lives_on():
    run_script(f"""{SAVER}
kept = next(batches := iter(DataLoader(samples, 4)))
save_later(kept, 0)
before = len(descriptors())
for _ in range(20):
    os.waitpid(os.fork() or os._exit(0), 0)
assert len(descriptors()) <= before + 1
check()
""")
