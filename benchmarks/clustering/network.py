"""Nodes with their own host name, processes, /dev/shm and network. They share the rest of the file system.

Two switches join them: `eth0` carries torchrun's rendezvous, and `fabric0` the collectives. The switches have a
namespace too, and no link leads out of it, so nothing here can reach or change this machine's own network.
"""

import shutil
import subprocess
from pathlib import Path

MANAGEMENT, FABRIC = "eth0", "fabric0"
_SUBNETS = {MANAGEMENT: "192.0.2", FABRIC: "198.51.100"}  # reserved for examples
_CONTAINER = ("unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
# It says when its namespaces exist, waits for its cables, and becomes the command, as a container's process 1.
_BOOT = """
echo "$1" >/proc/sys/kernel/hostname
mount -t tmpfs -o size=1g shm /dev/shm
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
echo
read -r cabled
shift 2
exec "$@" </dev/null >&2
"""


def why_unavailable() -> str | None:
    for tool in ("ip", "unshare", "nsenter"):
        if not shutil.which(tool):
            return f"{tool} is not installed"
    trial = [*_CONTAINER, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other"]
    done = subprocess.run(trial, capture_output=True, text=True)
    return f"it needs root and network namespaces ({done.stderr.strip()})" if done.returncode else None


def host_name(node: int) -> str:
    return f"node{node}"


class Cluster:
    """Use it in a `with` block, at the end of which every node is gone."""

    def __init__(self, nodes: int, folder: Path) -> None:
        self._folder = folder
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._boots = 0
        self._ports: dict[tuple[int, str], str] = {}
        hosts = [f"{_SUBNETS[MANAGEMENT]}.{node + 1} {host_name(node)}\n" for node in range(nodes)]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._switches = _once_ready(["unshare", "--net", "sh", "-c", "echo; read -r end"])
        for network in _SUBNETS:
            _ip(self._switches, f"link add name {network} up type bridge")

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *error: object) -> None:
        for process in (*self._running.values(), self._switches):
            process.kill()
            process.communicate()

    def boot(self, node: int, command: list[str], environment: dict[str, str]) -> None:
        """Start `command` on a fresh node, in place of any earlier one. Its output is added to NAME.log."""
        self.power_off(node)
        self._boots += 1
        booting = [*_CONTAINER, "sh", "-ec", _BOOT, "boot", host_name(node), str(self._folder), *command]
        with open(self._folder / f"{host_name(node)}.log", "a") as log:
            process = self._running[node] = _once_ready(booting, cwd=self._folder, env=environment, stderr=log)
        _ip(process, "link set lo up")
        for index, (network, subnet) in enumerate(_SUBNETS.items()):
            port = self._ports[node, network] = f"port{self._boots}-{index}"
            card = f"name {network} address 02:00:00:00:{index:02x}:{node:02x} netns {process.pid}"
            _ip(self._switches, f"link add name {port} type veth peer {card}", f"link set {port} master {network} up")
            _ip(process, f"address add {subnet}.{node + 1}/24 dev {network}", f"link set {network} up")
        assert process.stdin
        process.stdin.write(b"\n")

    def status(self, node: int) -> int | None:
        """Of the node's command, or None while it runs."""
        return self._running[node].poll()

    def set_link(self, node: int, network: str, state: str) -> None:
        """`state` is `up` or `down`. Packets on a link that is down are lost, and no peer is told."""
        _ip(self._switches, f"link set {self._ports[node, network]} {state}")

    def power_off(self, node: int) -> None:
        """The links go first, since a machine that loses power closes no connection."""
        if node in self._running:
            if self.status(node) is None:
                for network in _SUBNETS:
                    self.set_link(node, network, "down")
            self._running[node].kill()
            self._running[node].wait()


def _once_ready(command: list[str], **options: object) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)  # type: ignore[call-overload]
    if not process.stdout.readline():
        raise RuntimeError(f"cannot make namespaces: {command[0]} ended with status {process.wait()}")
    return process


def _ip(owner: subprocess.Popen[bytes], *commands: str) -> None:
    """In the network namespace of `owner`."""
    inside = ["nsenter", f"--net=/proc/{owner.pid}/ns/net", "ip", "-batch", "-"]
    subprocess.run(inside, input="\n".join(commands) + "\n", text=True, check=True)
