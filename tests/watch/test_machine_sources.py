"""What is read from a node: NCCL's words, made-up sysfs trees and a stand-in NVML. Then a real job with two of them."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from watched_jobs import LINK_ERROR
from watching import watch

from unstall.diagnose import Report, gather
from unstall.nccl.last_warning import completion_error
from unstall.watch.machine import probe
from unstall.watch.machine.addresses import own_addresses
from unstall.watch.machine.infiniband import Ports
from unstall.watch.machine.nvml import SONAME, Gpus
from unstall.watch.machine.probe import Probe
from unstall.watch.settings import STALLED_STATUS

A, B = "0000:3B:00.0", "0000:DB:00.0"
FROM = "Got completion from peer"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        pytest.param(
            f"NET/IB : {FROM} 10.0.0.2<40511> with error 12, opcode 32761, len 0, vendor err 129 (Recv)",
            ("10.0.0.2", 12, "", "", ""),
            id="2.18",
        ),
        pytest.param(
            f"NET/IB : {FROM} 10.0.0.2<1> with error 5, opcode 0, len 8, vendor err 244 (Send) "
            "localGid ::ffff:10.1.0.1 remoteGid ::ffff:10.1.0.2",
            ("10.0.0.2", 5, "", "::ffff:10.1.0.1", "::ffff:10.1.0.2"),
            id="2.18 on RoCE",
        ),
        pytest.param(
            f"NET/IB : {FROM} fe80::1%ib0<1> with status=12 opcode=129 len=0 vendor err 129 (Recv) localGid fd00::1 "
            "remoteGids::ffff:10.1.0.2",
            ("fe80::1%ib0", 12, "", "fd00::1", "::ffff:10.1.0.2"),
            id="2.21",
        ),
        pytest.param(
            f"NET/IB: {FROM} 10.0.0.2<1> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129  "
            "hca mlx5_3",
            ("10.0.0.2", 12, "mlx5_3", "", ""),
            id="2.30",
        ),
        pytest.param(f"NET/IB: {FROM}  with status=4 opcode=0", ("", 4, "", "", ""), id="the socket has no address"),
        ("NET/IB : mlx5_0:1 Got async event : port error", None),
        ("NET/IB: Device 1 marked as failed. Initiating recovery? Yes", None),
    ],
)
def test_each_releases_completion_error_is_read(text, parts):
    assert completion_error(text) == parts


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


UP = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "InfiniBand"}
DOWN = {"state": "1: DOWN", "phys_state": "2: Polling"}
SYMBOLS, TIMEOUTS = "counters/symbol_error", "hw_counters/local_ack_timeout_err"


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        pytest.param({SYMBOLS: 70, TIMEOUTS: 9}, {}, None, id="errors from before the job"),
        pytest.param({"counters/port_xmit_data": 1}, {"counters/port_xmit_data": 9}, None, id="traffic"),
        pytest.param(DOWN, {}, None, id="no cable"),
        pytest.param({SYMBOLS: "N/A (no PMA)"}, {SYMBOLS: 70}, None, id="no baseline"),
        ({SYMBOLS: 70}, {SYMBOLS: 75}, {"rises": {"symbol_error": 5}}),
        pytest.param({TIMEOUTS: 70}, {TIMEOUTS: 3}, {"rises": {"local_ack_timeout_err": 3}}, id="reset"),
        pytest.param({SYMBOLS: 65535}, {}, {"saturated": ["symbol_error"]}, id="full"),
        ({}, DOWN, {"state": "DOWN (Polling)", "is_down": True}),
        pytest.param({}, None, {"state": "gone", "is_down": True}, id="the adapter has gone"),
    ],
)
def test_only_what_changed_during_the_job_is_told_of_a_port(tmp_path, before, after, change):
    port = tmp_path / "mlx5_1/ports/1"
    write(tmp_path / "mlx5_0/ports/1", UP)
    write(port, UP | before)
    ports = Ports(tmp_path)
    ports.look()
    if after is None:
        shutil.rmtree(tmp_path / "mlx5_1")
    else:
        write(port, after)
    ports.look()  # a later check must tell the same
    usual = {"name": "mlx5_1:1", "state": "ACTIVE", "is_down": False, "rises": {}, "saturated": []}
    assert ports.look()["changed"] == ([usual | change] if change else [])


def test_a_roce_port_is_still_known_by_its_gid_once_it_is_down(tmp_path):
    gids = [
        "fe80:0000:0000:0000:0000:0000:0000:0001",
        "0000:0000:0000:0000:0000:ffff:0a01:0002",
        ":".join(["0000"] * 8),
    ]
    write(tmp_path / "mlx5_1/ports/1", UP | {"link_layer": "Ethernet"} | {f"gids/{n}": g for n, g in enumerate(gids)})
    ports = Ports(tmp_path)
    ports.look()
    write(tmp_path / "mlx5_1/ports/1", DOWN | {"gids/1": gids[2]})
    assert ports.look()["gids"] == {"10.1.0.2": "mlx5_1:1"}


def test_the_nodes_addresses_are_those_of_its_interfaces():
    psutil = pytest.importorskip("psutil")
    every = [each for listed in psutil.net_if_addrs().values() for each in listed]
    expected = {each.address for each in every if each.family in (socket.AF_INET, socket.AF_INET6)}
    assert set(own_addresses()) == {
        each for each in expected if not each.startswith(("127.", "169.254.", "::1", "fe80"))
    }


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / SONAME
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("stand_in_nvml.c"), "-o", library], check=True)
    return library


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", str(tmp_path / "gpus"))
    write(tmp_path / "gpus", {f"{A}/ecc0": 0, f"{B}/ecc0": 40, f"{B}/ecc1": 1, f"{B}/xids": 13})
    return tmp_path / "gpus"


@pytest.mark.parametrize(
    ("after", "faults"),
    [
        pytest.param({}, None, id="errors from before the job"),
        pytest.param({"status": 3}, None, id="not supported"),
        ({"xids": "13\n74\n74\n48"}, {"xids": [74, 48]}),
        ({"ecc0": 45, "ecc1": 2}, {"ecc_errors": {"corrected": 5, "uncorrected": 1}}),
        ({"status": 15}, {"is_lost": True}),
        ({"xids": "13\n79"}, {"is_lost": True, "xids": [79]}),
    ],
)
def test_only_what_happened_during_the_job_is_told_of_a_gpu(nvml, gpus, after, faults):
    watched, bus_ids = Gpus(str(nvml)), [A, B, "0000:00:00.0"]
    assert watched.look(bus_ids) == {}
    write(gpus / B, after)
    watched.look(bus_ids)
    usual = {"is_lost": False, "xids": [], "ecc_errors": {}}
    assert watched.look(bus_ids) == ({B: usual | faults} if faults else {})


def look(node):
    node.begin_look()
    return node.finish_look()


def test_a_node_with_neither_source_tells_nothing(tmp_path):
    node = Probe(Ports(tmp_path / "none"), Gpus(str(tmp_path / SONAME)))
    node.watch_gpus({A})
    readings = look(node)
    assert not {"NVML", "stuck"} & set(readings) and not readings.get("InfiniBand", {}).get("active")


def test_drivers_that_block_are_named_and_read_once_they_return(nvml, gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_STUCK_SECONDS", 0.2)
    write(gpus, {"blocked": "", f"{B}/status": 15})
    state = tmp_path / "sysfs/mlx5_0/ports/1/state"
    state.parent.mkdir(parents=True)
    os.mkfifo(state)
    node = Probe(Ports(tmp_path / "sysfs"), Gpus(str(nvml)))
    node.watch_gpus({B})
    assert look(node)["stuck"] == ["InfiniBand", "NVML"]

    (gpus / "blocked").unlink()
    state.write_text(UP["state"])
    deadline = time.monotonic() + 30
    while not {"InfiniBand", "NVML"} <= set(readings := node.finish_look()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert readings["NVML"][B]["is_lost"] and readings["InfiniBand"]["active"] == 1


def test_a_link_error_ends_a_job_at_the_report_limit_and_an_old_one_is_only_quoted(tmp_path, nvml):
    (tmp_path / SONAME).symlink_to(nvml)
    job = watch("LinkError", tmp_path, stall_after=None, report_after=3, exit_after=1000)
    assert (job.verdict, job.statuses) == (("collective_stall", []), [STALLED_STATUS] * 3), job.output
    (report,) = job.reports
    host, quotes = socket.gethostname(), {source["text"]: source["file"] for source in report["shown_by"]}
    assert f"between rank 1 on {host} and one of ranks 0, 2 on {host} (127.0.0.1), status 12" in report["summary"]
    assert "between rank 0" not in report["summary"] and quotes[f"NCCL: {LINK_ERROR}"] == "rank 1"
    assert [rank for text, rank in quotes.items() if "is old, and training went on" in text] == ["rank 0"]
    assert "the GPU of rank 2, FFFF:02:00.0, during the job: Xid 74 (an NVLink error)" in quotes
    assert Report.of(gather([tmp_path / "reports"])).verdict.summary == report["summary"]


@pytest.mark.slow
def test_a_link_error_that_comes_after_the_verdict_is_reported_as_the_same_attempt(tmp_path):
    job = watch("LateLinkError", tmp_path, stall_after=None, report_after=3, exit_after=1000)
    assert job.statuses == [STALLED_STATUS] * 3, job.output
    assert ["It cannot finish" in report["summary"] for report in job.reports] == [False, True]
    assert "NCCL has now reported an error" in job.output and len(list(tmp_path.glob("reports/*/attempt.json"))) == 1
