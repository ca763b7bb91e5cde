"""The scheduler under every interleaving that Hypothesis can think of, with no processes."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from shmloader.errors import Failure
from shmloader.pipeline.feeder.read_ring import SLOT_BYTES, ReadRing
from shmloader.pipeline.feeder.scheduler import Batch, Scheduler
from shmloader.pipeline.reports import Report


class World:
    """Plays the batcher, the readers and the decoders, finishing work in any order."""

    def __init__(self, random, reads, read_slots, batch_slots):
        self.random, self.slots = random, (read_slots, batch_slots)
        self.scheduler = Scheduler(reads=reads)
        self.reading, self.runs, self.wanted, self.filled = [], [], {}, {}
        self.rows = {}
        self.serial, self.reserved = 0, 0
        self.ring = ReadRing(SimpleNamespace(slots=12), self.reserve)
        self.is_open = False

    def reserve(self, start, length):
        assert start == self.reserved
        if self.random.random() < 0.05:
            raise OSError
        self.reserved += length

    def request(self):
        indices = [self.serial * 10 + row for row in range(self.random.randint(1, 5))]
        self.wanted[self.serial] = indices
        self.scheduler.request(Batch(self.serial, 0, range(len(indices))), indices)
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
            scheduler.read_slots = random.randint(1, self.slots[0])
        backwards = random.choice([None, lambda index: (0, -index)])
        length = random.randint(1, 3)
        is_due = scheduler.can_fill_a_read(length) or not (self.runs or self.reading)
        if is_due and (run := scheduler.take_reads(length, backwards)):
            extent = self.ring.claim(random.randint(0, 4 * SLOT_BYTES), len(run))
            for task in run:
                task.extent = extent
            self.reading += run
        if run := scheduler.take_run(random.randint(1, 3)):
            assert len({task.batch for task in run}) == 1
            assert len(run) == 1 or not any(task.redone for task in run)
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
        extents = {task.extent for task in self.reading + decoding if task.extent}
        read_slots = [e.first + n for e in extents for n in range(e.slots)]
        assert len(set(read_slots)) == len(read_slots)
        assert all(slot < self.reserved // SLOT_BYTES <= 12 for slot in read_slots)
        assert self.scheduler.slots_in_use[0] <= self.slots[0]
        batches = {task.batch for task in decoding} | set(self.filled.values())
        assert len({batch.slot for batch in batches} & set(range(self.slots[1]))) == len(batches)

    def finish_read(self):
        task = self.reading.pop(self.random.randrange(len(self.reading)))
        if task.index % 7 == 0:
            self.scheduler.read_failed(task, Failure("unreadable"))
        else:
            alike = [t for t in self.reading if t.batch is task.batch and t.index % 7]
            run = [task, *self.random.sample(alike, self.random.randint(0, len(alike)))]
            self.reading = [t for t in self.reading if t not in run]
            for task in run:
                if task.extent and self.random.random() < 0.5:
                    task.offset = 0
            self.scheduler.was_read(run)

    def finish_run(self):
        run = self.runs.pop(self.random.randrange(len(self.runs)))
        if self.random.random() < 0.2:  # its decoder dies, having scribbled on the rows
            for task in run:
                self.rows[task.batch.slot, task.row] = None
                self.scheduler.was_lost(task, None)
            return
        failures = {task.row: Failure("bad") for task in run if task.index % 7 in (0, 1)}
        if not self.is_open and not failures:
            self.is_open = True
            self.scheduler.open(self.slots[1])
        self.rows.update(((task.batch.slot, task.row), task.index) for task in run)
        self.scheduler.was_decoded(run, Report(failures=failures))

    def consume(self):
        serial = next(iter(self.wanted))
        batch = self.filled.pop(serial)
        for row, index in enumerate(self.wanted.pop(serial)):
            assert (row in batch.outcome.report.failures) == (index % 7 in (0, 1))
            assert row in batch.outcome.report.failures or self.rows[batch.slot, row] == index
        self.scheduler.release(batch.slot)


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.booleans(), st.integers(1, 9), st.integers(1, 4))
def test_every_request_is_met_and_no_slot_is_shared_or_lost(random, reads, read_slots, batch_slots):
    world = World(random, reads, read_slots, batch_slots)
    for _ in range(150):
        random.choices([world.step, world.request, world.cancel], [40, 8, 1])[0]()
    while world.step():
        pass
    assert not (world.wanted or world.scheduler.unfinished or world.scheduler.decodable)
    assert not world.scheduler.slots_in_use[0]
    assert not world.reserved or world.ring.claim(world.reserved - 1, 1).first == 0
    if world.is_open:
        assert sorted(world.scheduler._free_batch_slots) == list(range(batch_slots))


def test_a_read_waits_until_a_whole_run_has_slots():
    scheduler = Scheduler(reads=True)
    scheduler.read_slots = 16
    scheduler.request(Batch(0, 0, range(2)), range(2))
    scheduler.request(Batch(1, 1, range(40)), range(40))
    short, *_ = (scheduler.take_reads(4) for _ in range(4))
    assert len(short) == 2 and not scheduler.can_fill_a_read(4)
    scheduler.was_read(short)
    assert scheduler.can_fill_a_read(4) and len(scheduler.take_reads(4)) == 4
