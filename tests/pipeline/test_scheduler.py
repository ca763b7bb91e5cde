"""The scheduler under every interleaving that Hypothesis can think of, with no processes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shmloader.errors import Failure
from shmloader.pipeline.feeder.scheduler import Batch, Scheduler
from shmloader.pipeline.ipc.messages import NO_SLOT, RowReport


class World:
    """Plays the batcher, the readers and the decoders, finishing work in any order."""

    def __init__(self, random, reads, read_slots, batch_slots):
        self.random, self.slots = random, (read_slots, batch_slots)
        self.scheduler = Scheduler(reads=reads)
        self.reading, self.runs, self.wanted, self.filled = [], [], {}, {}
        self.rows = {}
        self.serial, self.read_slots, self.first_slot = 0, 1, 0
        self.is_open = False

    def request(self):
        indices = [self.serial * 10 + row for row in range(self.random.randint(1, 5))]
        self.wanted[self.serial] = indices
        self.scheduler.request(
            Batch(self.serial, 0, 0, len(indices)), indices, cached=range(2, 999, 7)
        )
        self.serial += 1

    def cancel(self):
        self.scheduler.cancel()
        self.wanted.clear()
        while self.filled:
            self.scheduler.release(self.filled.popitem()[1].slot)

    def step(self):
        """Returns whether anything could be done."""
        random, scheduler = self.random, self.scheduler
        if random.random() < 0.1:
            self.read_slots = min(self.read_slots + 1, self.slots[0])
            if random.random() < 0.2:
                self.first_slot += scheduler._read_slots
                scheduler.retire_read_slots()
            scheduler.set_read_slots(self.read_slots)
        backwards = random.choice([None, lambda index: (0, -index)])
        self.reading += scheduler.take_reads(random.randint(1, 3), backwards)
        if run := scheduler.take_run(random.randint(1, 3)):
            self.runs.append(run)
        self.check_each_slot_has_one_owner()
        moves = [self.finish_read] * bool(self.reading) + [self.finish_run] * bool(self.runs)
        moves += [self.consume] * (next(iter(self.wanted), None) in self.filled)
        if moves:
            random.choice(moves)()
        finished = scheduler.take_finished()
        self.filled.update((batch.batch_id, batch) for batch in finished)
        return bool(moves or finished)

    def check_each_slot_has_one_owner(self):
        decoding = [task for run in self.runs for task in run]
        read_slots = [t.read_slot for t in self.reading + decoding if t.read_slot != NO_SLOT]
        assert len(set(read_slots)) == len(read_slots) and set(read_slots) <= set(
            range(self.first_slot + self.slots[0])
        )
        batches = {task.batch for task in decoding} | set(self.filled.values())
        assert len({batch.slot for batch in batches} & set(range(self.slots[1]))) == len(batches)

    def finish_read(self):
        task = self.reading.pop(self.random.randrange(len(self.reading)))
        if task.index % 7 == 0:
            self.scheduler.read_failed(task, Failure("unreadable"))
        else:
            self.scheduler.was_read(task, self.random.choice([5, None]))

    def finish_run(self):
        run = self.runs.pop(self.random.randrange(len(self.runs)))
        if self.random.random() < 0.2:  # its decoder dies, having scribbled on the rows
            for task in run:
                self.rows[task.batch.slot, task.row] = None
                self.scheduler.was_lost(task, None)
            return
        failures = {n: Failure("bad") for n, task in enumerate(run) if task.index % 7 in (0, 1)}
        if not self.is_open and not failures:
            self.is_open = True
            self.scheduler.open(self.slots[1])
        self.rows.update(((task.batch.slot, task.row), task.index) for task in run)
        self.scheduler.was_decoded(run, RowReport(failures, {}, {}, [], []))

    def consume(self):
        serial = next(iter(self.wanted))
        batch = self.filled.pop(serial)
        for row, index in enumerate(self.wanted.pop(serial)):
            assert (row in batch.report.failures) == (index % 7 in (0, 1))
            assert row in batch.report.failures or self.rows[batch.slot, row] == index
        self.scheduler.release(batch.slot)


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.booleans(), st.integers(1, 6), st.integers(1, 4))
def test_every_request_is_met_and_no_slot_is_shared_or_lost(random, reads, read_slots, batch_slots):
    world = World(random, reads, read_slots, batch_slots)
    for _ in range(150):
        random.choices([world.step, world.request, world.cancel], [40, 8, 1])[0]()
    while world.step():
        pass
    assert not world.wanted
    if world.is_open:
        free = [slot - world.first_slot for slot in world.scheduler._free_read_slots]
        assert sorted(free) == list(range(world.read_slots)) and not world.scheduler.retired_in_use
        assert sorted(world.scheduler._free_batch_slots) == list(range(batch_slots))
