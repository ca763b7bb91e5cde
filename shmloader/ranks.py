"""Counts the ranks of a distributed job that share this machine."""

from __future__ import annotations

import os
import re
import sys

# Where Open MPI, MPICH, MVAPICH and srun give the number of tasks that they started on a machine.
_LOCAL_TASKS = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def local_ranks() -> int:
    """Return how many ranks of a distributed job run on this machine."""
    if ranks := _count_in("LOCAL_WORLD_SIZE"):
        return ranks
    if (tasks := max(map(_count_in, _LOCAL_TASKS))) > 1:  # a single task may start the ranks itself
        return tasks
    # mp.spawn and Lightning give only the size of the whole job.
    group, cuda = sys.modules.get("torch.distributed"), sys.modules.get("torch.cuda")
    world = _count_in("WORLD_SIZE") or 1
    if group and group.is_available() and group.is_initialized():
        world = int(group.get_world_size())
    master = os.environ.get("MASTER_ADDR", "")
    if master in ("localhost", "127.0.0.1", "::1"):  # no other machine could join
        return world
    if cuda and cuda.is_initialized():
        return min(world, int(cuda.device_count()) or 1)
    return 1 if master else world  # in doubt, too many decoders cost less than too few


def _count_in(variable: str) -> int:
    """Return the first number in an environment variable, or 0. Slurm writes "4(x2),3"."""
    digits = re.match(r"\d+", os.environ.get(variable, ""))
    return int(digits[0]) if digits else 0
