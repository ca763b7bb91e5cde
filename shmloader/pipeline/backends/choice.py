"""Chooses how a job's workers start."""

from __future__ import annotations

from ... import system
from ...errors import DatasetError, warn
from ...imaging.settings import user_plugins
from ..job import Job, Launch
from .pickling import PickledJob, dump_job
from .processes import ProcessWorkers
from .worker_group import WorkerGroup


def start_workers(job: Job, launch: Launch | None) -> WorkerGroup:
    """Start the job's workers as threads or processes, and return them."""
    if launch:
        from .contexts import ContextWorkers

        return ContextWorkers(job, launch)
    if job.options.in_threads:
        from .threads import ThreadWorkers  # it imports all of the workers' code

        return ThreadWorkers(job)
    return ProcessWorkers(job, _pickle_unless_forking(job))


def _pickle_unless_forking(job: Job) -> PickledJob | None:
    """Return the job for a fresh interpreter, or None if the workers are to be forked.

    A fresh interpreter inherits nothing from the training process, but imports users' code slowly.
    """
    context = job.options.multiprocessing_context
    if context == "fork":
        return None
    prefers_fork = (
        job.source.traits.runs_user_code or user_plugins() or job.source.protocols.needs_fork
    )
    if context == "spawn" or not system.LINUX or not prefers_fork:
        return dump_job(job)
    from .threads import may_hold_locks

    if may_hold_locks():
        try:
            return dump_job(job)
        except DatasetError:
            warn(
                "This dataset cannot be pickled, so its workers are forked while another loader's "
                "threads run. They will hang if they inherit a held lock. Use the same backend "
                "for both loaders."
            )
    return None
