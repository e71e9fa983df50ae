"""Runs a command in a network namespace of its own, so that nothing it starts can reach beyond loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net"]


def is_available():
    return bool(shutil.which("unshare")) and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def run(*command, timeout=420, **variables):
    """Raises if `command` fails. Its processes end with it, since they share its process namespace.

    Without namespaces it runs as it is, so a test that could reach beyond loopback must check `is_available`.
    """
    own_processes = ["--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated = [*UNSHARE, *own_processes, sys.executable, __file__] if is_available() else []
    done = subprocess.run(
        [*isolated, *map(str, command)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-12000:]
    return done.stdout


def for_ray(home):
    """Variables that keep Ray from asking cloud metadata, or a public address, where it is."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def bring_up(device, address=None):
    from pyroute2 import IPRoute

    with IPRoute() as network:
        (index,) = network.link_lookup(ifname=device)
        if address:
            network.addr("add", index=index, address=address, prefixlen=24)
        network.link("set", index=index, state="up")


if __name__ == "__main__":
    bring_up("lo")
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
