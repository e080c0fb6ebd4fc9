"""What does this libnccl do when an InfiniBand send completes with an error?

The transport, the proxy's loop and both error calls are the released binary's code. The fabric is a loopback, and the
communicator and its one proxy operation are made up, since real ones need a GPU.

Exits with 0 if ncclCommGetAsyncError reports the error, 1 if it does not, and 2 if the library cannot be probed.
"""

import ctypes
import sys
import tempfile
from ctypes import addressof, byref, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import click

from ib_connection import CannotProbe, Connection, build_fabric, find_functions
from unstall.errors import UnstallError
from unstall.nccl import library

STRUCT_BYTES = 1 << 15  # more than any of the three takes
OPERATION_READY = 1
MAGIC = 0x0280028002800280
RESULTS = {0: "ncclSuccess", 2: "ncclSystemError", 3: "ncclInternalError", 6: "ncclRemoteError"}


@dataclass(frozen=True)
class Layout:
    """The offsets of the fields that we fill in, by `offsetof` on that release's src/include/comm.h and proxy.h."""

    proxy_abort_flag: int
    proxy_active: int
    operation_progress: int
    operation_state: int
    comm_proxy: int
    comm_magics: tuple[int, ...] = ()


LAYOUTS = {
    "2.18.3": Layout(64, 1288, 6912, 6952, 10768),
    "2.21.5": Layout(64, 1392, 11008, 11088, 15216, (0, 16280)),
}


@dataclass
class Findings:
    transport_result: int = 0
    proxy_goes_on: bool = False
    async_error: int = 0


def fail_a_send_in_the_proxy(libnccl: Path, layout: Layout, connection: Connection) -> Findings:
    """Run the proxy thread's loop on this thread, with one operation, whose send fails."""
    findings, abort_flag = Findings(), c_uint32()

    @ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
    def progress(proxy: int, operation: int) -> int:
        if findings.transport_result:
            findings.proxy_goes_on = True
            abort_flag.value = 1  # as ncclCommAbort would; the loop has no other end
        else:
            findings.transport_result = connection.break_link()
        return findings.transport_result or -1  # success would send the loop to parts that are not made up

    comm, proxy, operation = (ctypes.create_string_buffer(STRUCT_BYTES) for _ in range(3))
    c_void_p.from_buffer(operation, layout.operation_progress).value = ctypes.cast(progress, c_void_p).value
    c_int.from_buffer(operation, layout.operation_state).value = OPERATION_READY
    c_void_p.from_buffer(proxy, layout.proxy_active).value = addressof(operation)
    c_void_p.from_buffer(proxy, layout.proxy_abort_flag).value = addressof(abort_flag)
    c_void_p.from_buffer(comm, layout.comm_proxy).value = addressof(proxy)
    for offset in layout.comm_magics:
        c_uint64.from_buffer(comm, offset).value = MAGIC

    loop = find_functions(libnccl, {"proxy": ["_Z17ncclProxyProgressPv"]})["proxy"]
    ctypes.CFUNCTYPE(c_void_p, c_void_p)(loop)(proxy)
    if not findings.transport_result:
        raise CannotProbe("its proxy never saw the send fail.")
    error = c_int(-1)
    if ctypes.CDLL(str(libnccl)).ncclCommGetAsyncError(comm, byref(error)):
        raise CannotProbe("it refuses the made-up communicator.")
    findings.async_error = error.value
    return findings


def probe(libnccl: Path) -> bool:
    version = str(library.load(libnccl).version)
    if version not in LAYOUTS:
        raise CannotProbe(f"it is {version}, and this probe knows the structures of {' and '.join(LAYOUTS)} only.")
    with tempfile.TemporaryDirectory() as folder:
        connection = Connection(libnccl, build_fabric(Path(folder)))
    findings = fail_a_send_in_the_proxy(libnccl, LAYOUTS[version], connection)
    print(f"NCCL {version}, after a completion error:")
    print(f"  The transport returns: {RESULTS.get(findings.transport_result, findings.transport_result)}")
    print(f"  ncclGetLastError:      {connection.last_warning()}")
    print(f"  The proxy thread:      {'goes on' if findings.proxy_goes_on else 'exits'}")
    print(f"  ncclCommGetAsyncError: {RESULTS.get(findings.async_error, findings.async_error)}")
    return bool(findings.async_error)


@click.command(help=__doc__)
@click.argument("libnccl", type=Path)
def main(libnccl: Path) -> None:
    try:
        sys.exit(0 if probe(library.locate(libnccl)) else 1)
    except (CannotProbe, UnstallError) as error:
        print(f"cannot probe {libnccl}: {error}")
        sys.exit(2)


if __name__ == "__main__":
    main()
