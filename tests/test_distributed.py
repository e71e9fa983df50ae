import os
import socket
import subprocess
import sys

import pytest
import torch
import two_ranks
from torch.testing import assert_close


@pytest.mark.skipif(torch.accelerator.is_available() or sys.platform != "linux", reason="runs two CPU ranks on Linux")
def test_two_ranks_end_with_the_weights_and_statistics_of_one_and_resume_exactly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, two_ranks.__file__, tmp_path],
            env=os.environ | meeting | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(f"rank{rank}.pt") for rank in "01")
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, two_ranks.results(1), atol=2e-5, rtol=0)
