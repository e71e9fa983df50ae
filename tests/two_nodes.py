"""Runs a launch command as two machines: one in this network namespace and one in another, joined by a cable."""

import os
import subprocess
import sys

from isolation import bring_up
from pyroute2 import IPRoute


def launch(rank, command):
    bring_up(f"cable{rank}", f"10.0.0.{rank + 1}")
    flags = ["--machine_rank", str(rank), "--main_process_ip", "10.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": f"cable{rank}"}
    return subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *flags, *command], env=environment
    ).returncode


if __name__ == "__main__":
    if sys.argv[1] == "second":
        bring_up("lo")
        print(flush=True)
        input()
        os.dup2(2, 1)
        sys.exit(launch(1, sys.argv[2:]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    second = subprocess.Popen(["unshare", "--net", sys.executable, __file__, "second", *sys.argv[1:]], **pipes)
    second.stdout.readline()
    with IPRoute() as network:
        network.link("add", ifname="cable0", kind="veth", peer={"ifname": "cable1", "net_ns_pid": second.pid})
    second.stdin.write(b"\n")
    second.stdin.flush()
    sys.exit(launch(0, sys.argv[1:]) or second.wait())
