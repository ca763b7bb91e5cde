"""Ranks that no launcher has counted."""

import pytest
from support import run_script


@pytest.mark.slow
def test_the_ranks_of_a_process_group_share_the_cpus(tmp_path):
    out = run_script(
        """
        import torch
        from shmloader import system
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        warnings.simplefilter("ignore", DeprecationWarning)
        os.sched_getaffinity = lambda _: range(16)
        def train(rank):
            store = f"file://{sys.argv[1]}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            os.write(1, b"%d " % system.cpu_share(Path(sys.argv[1])))
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
        """,
        tmp_path,
    )
    assert out == "8 8 "
