"""Starts the supervisor process, as a fork or a fresh interpreter, and stops it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress

from ...errors import WorkerError
from ..ipc.channel import Channel, wait_for
from ..ipc.messages import Setup
from ..job import Job
from .pickling import PickledJob
from .worker_group import EXIT_CHECK, GRACE, ONE_THREAD, WorkerGroup, consumer_signals

_STOP_TIMEOUT = GRACE + 1.0
_REAP_TIMEOUT = 30.0  # a killed fork of a large process takes seconds to free its page tables

# Unlike multiprocessing's "spawn", this never runs the user's script again.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
    f"from {__package__} import supervisor; "
    "supervisor.main_in_fresh_interpreter(sys.argv[1].split())"
)


class ProcessWorkers(WorkerGroup):
    """A WorkerGroup of processes. The consumer uses it to control the supervisor."""

    def __init__(self, job: Job, pickled_job: PickledJob | None) -> None:
        """Start the supervisor: in a fresh interpreter with `pickled_job`, or else by a fork."""
        self.context = "fork" if pickled_job is None else "spawn"
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_code: int | None = None
        self._signals = consumer_signals()
        opened: list[Channel] = []
        # The child inherits the mask, and unblocks the signals once it has handlers for them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            opened += Channel.pair()
            opened += Channel.pair()
            self.control, their_control, self.feeder, their_feeder = opened
            if pickled_job is None:
                self._pid = self._fork(job, their_control, their_feeder)
            else:
                self._pid = self._spawn(job, pickled_job, their_control, their_feeder)
                self.control.post(Setup(pickle.dumps(pickled_job)))
            opened = [their_control, their_feeder]
        except OSError as error:
            raise WorkerError(f"Cannot start the workers: {error}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for channel in opened:
                channel.close()

    def _fork(self, job: Job, control: Channel, feeder: Channel) -> int:
        """Fork the supervisor and return its pid. In the child, this never returns."""
        # Imported here, they are imported once for all epochs, and never if no worker is a fork.
        from ..fetcher import import_hooks
        from . import supervisor

        import_hooks(job)
        for stream in (sys.stdout, sys.stderr):  # or each worker would print what is buffered
            with suppress(AttributeError, ValueError, OSError):
                stream.flush()
        parent = os.getpid()
        if pid := os.fork():
            return pid
        self.control.close()
        self.feeder.close()
        supervisor.main(lambda: (job, []), parent, control, feeder, self._signals)

    def _spawn(self, job: Job, pickled_job: PickledJob, control: Channel, feeder: Channel) -> int:
        """Start the supervisor in a fresh interpreter, and return its pid."""
        fds = control.fileno(), feeder.fileno()
        numbers = " ".join(map(str, (os.getpid(), *fds, *self._signals)))
        # A relative entry may no longer lead to this package if the program has changed folder.
        home = os.path.abspath(os.path.join(__file__, "..", "..", "..", ".."))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, numbers, *map(str, sys.path), home],
            stdin=subprocess.DEVNULL,
            pass_fds=(*fds, *pickled_job.fds, *(job.cache.fds if job.cache else ())),
            env=os.environ | ONE_THREAD,
        )
        return self._process.pid

    def exit_code(self, *, wait: bool = False) -> int | None:
        """Return the supervisor's exit code, or None if it is still running."""
        if self._process:
            return self._process.wait() if wait else self._process.poll()
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self._pid, 0 if wait else os.WNOHANG)
                self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the program ignores SIGCHLD, or reaps its children itself
                self._exit_code = 0
        return self._exit_code

    def stop(self) -> None:
        """Ask the supervisor to stop, kill it if it takes too long, and reap it."""
        self.control.finish_sending()
        self.feeder.hang_up()
        # Killing the supervisor before it has reaped its children would leave them as zombies.
        if not self._wait_for_end(_STOP_TIMEOUT) and self._resume_if_it_has_children():
            self._wait_for_end(_REAP_TIMEOUT)
        if self.exit_code() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        # Popen's destructor is Python code: it must run here, where no Ctrl-C can be lost in it.
        self._exit_code, self._process = self.exit_code(wait=True), None
        self.control.close()
        self.feeder.discard_unread()
        self.feeder.close()

    def _wait_for_end(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the supervisor has ended."""
        deadline = time.monotonic() + seconds
        with suppress(EOFError):
            while self.exit_code() is None:  # a stray fork may hold back the end-of-file
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                if wait_for([self.control], min(left, EXIT_CHECK)):
                    self.control.receive(wait=False)
        return True

    def _resume_if_it_has_children(self) -> bool:
        """Return whether the supervisor has children. If so, undo any SIGSTOP that it got."""
        with suppress(ImportError, OSError):  # an exiting Python may refuse imports
            import psutil

            with suppress(psutil.Error):
                if psutil.Process(self._pid).children():
                    os.kill(self._pid, signal.SIGCONT)
                    return True
        return False
