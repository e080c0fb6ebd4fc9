"""Settings, the record, the nodes' exchange and the memory of earlier attempts."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

import unstall
from faulting.simulated import snapshot
from ranks import join_world, results
from toys import fit
from unstall.cli import main
from unstall.diagnose.report_folders import one_incident
from unstall.frames.symptoms import is_symptom
from unstall.watch import attempts, node_folder, record
from unstall.watch.attempts import Attempt
from unstall.watch.inside import session
from unstall.watch.inside.collectives import CollectiveLog
from unstall.watch.inside.monitor_start import monitor_pid
from unstall.watch.monitor import exchange, node
from unstall.watch.monitor.bounded import Bounded
from unstall.watch.monitor.exchange import Answer, Exchange
from unstall.watch.monitor.loop import Monitor
from unstall.watch.monitor.node import Node
from unstall.watch.record import Files, Record
from unstall.watch.settings import GAVE_UP_STATUS, WatchSettings


def test_the_environment_beats_arguments(monkeypatch, tmp_path):
    monkeypatch.setenv("UNSTALL_STALL_AFTER", " 7.5 ")
    monkeypatch.setenv("UNSTALL_LIMITS", "Start-up=60, checkpoint=90,")
    monkeypatch.setenv("UNSTALL_ON_STALL", "Report")
    limits = {"checkpoint": 1, "teardown": 2, "validation": None}
    chosen = WatchSettings.choose(stall_after=1, report_after=2, on_stall="exit", report_dir="here", limits=limits)
    assert chosen.report_limits == chosen.exit_limits == {"step": 7.5, "startup": 60, "checkpoint": 90, "teardown": 2}
    assert (chosen.on_stall, chosen.report_dir) == ("report", str(tmp_path / "here"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stall-after", "0"], "--stall-after is '0'"),
        (["--stall-after", "nan"], "--stall-after is 'nan'"),
        (["--limit", "saving=5"], "names 'saving', which is no phase"),
        (["--limit", "checkpoint"], "checkpoint in --limit is ''"),
        (["--report-dir", "taken/inside"], "taken is a file"),
        (["--report-dir", "s3://bucket"], "a folder on a file system"),
    ],
)
def test_bad_flags_are_refused_by_name(tmp_path, flags, message):
    (tmp_path / "taken").touch()
    result = CliRunner().invoke(main, ["run", *flags, "--", "no-such-command"])
    assert result.exit_code == 1 and message in result.output


def _issue_many(rank, folder):
    join_world(rank)
    into = Record.create(folder / f"{rank}.record", {})
    log, distributed, tensor = CollectiveLog(into), torch.distributed, torch.ones(3, device="cuda")
    log.install()
    peer = distributed.P2POp(distributed.isend if rank else distributed.irecv, tensor, 1 - rank)
    distributed.batch_isend_irecv([peer])[0].wait()
    distributed.all_gather_into_tensor(torch.ones(6, device="cuda"), tensor)
    first = into.entries()
    sizes, tensor, on_the_host = [], tensor.cpu(), distributed.new_group(backend="gloo")
    for _ in range(2):
        for _ in range(record.RING_ENTRIES):
            distributed.all_reduce(tensor, group=on_the_host)
        sizes.append(into.fields[record.CATALOG_BYTES])
    log.remove()
    catalog = {(table, key): value for table, key, value in into.catalog(0, sizes[-1])}
    described = [
        (catalog["channel", e.channel]["members"], *catalog["site", e.site], catalog["dtype", e.dtype], e.elements)
        for e in first
    ]
    return described, sizes, [entry.sequence for entry in into.entries()]


def test_the_record_holds_each_collective_and_does_not_grow(tmp_path):
    for described, sizes, sequences in results(_issue_many, 2, tmp_path):
        assert [(members, operation, dtype, size) for members, operation, _, dtype, size in described] == [
            ({"range": [1, -1, -1]}, "SEND/RECV", "float32", 3),
            ({"range": [0, 2, 1]}, "ALLGATHER", "float32", 3),
        ]
        assert all(site[-1][:2] == ["_issue_many", __file__] for _, _, site, _, _ in described)
        assert sizes[0] == sizes[1]
        assert sequences == list(range(record.RING_ENTRIES + 1, 2 * record.RING_ENTRIES + 1))


def _backward_passes(rank, folder, device):
    if device == "cuda":
        join_world(rank)
    else:
        torch.distributed.init_process_group("gloo")
    own_group = [torch.distributed.new_group([member]) for member in range(2)][rank]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
    into = Record.create(folder / f"{rank}.record", {})
    log, issued = CollectiveLog(into), []
    log.install()
    for is_detached in (False, True, False):
        loss = model(torch.ones(2, device=device)).sum()
        log.note_gradients(model.process_group)
        (loss.detach().requires_grad_() if is_detached else loss).backward()
        issued.append((into.issued[1], [entry.sequence for entry in into.entries() if entry.channel]))
    collectives = into.fields[record.COLLECTIVES]
    torch.distributed.all_reduce(torch.ones(1, device=device), group=own_group)
    return issued, into.fields[record.COLLECTIVES] - collectives, into.fields[record.OWN_GROUP_CALLS]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_neither_a_detached_backward_pass_nor_a_group_of_one_is_a_collective(tmp_path, device):
    assert results(_backward_passes, 2, tmp_path, device) == [([(1, [1]), (1, [1]), (2, [1, 2])], 0, 1)] * 2


COMPILED = """
import pathlib, torch, torch._dynamo, unstall
from unstall.key_guard.guard import KeyGuard
from unstall.watch.inside.collectives import CollectiveLog
from unstall.watch.record import Record

OUR_FOLDER = unstall.__path__[0]

def step(x):
    torch.distributed.all_reduce(y := x + 1, async_op=True).wait()
    torch.distributed.broadcast(y, 0)
    return y * 2

def compiled():
    torch._dynamo.reset()
    result = torch.compile(step, backend="eager")(torch.ones(2)).tolist()
    files = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    return result, files.count("<string>"), [file for file in files if file.startswith(OUR_FOLDER)]

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
stock = compiled()
torch.distributed.ProcessGroup.size = lambda group: 2  # calls in a group of one take a shorter path
torch.distributed.distributed_c10d._world.pg_group_ranks[torch.distributed.group.WORLD] = {0: 0, 1: 1}
KeyGuard(str, uses_cuda=False)
CollectiveLog(Record.create(pathlib.Path("record"), {})).install()
assert (recorded := compiled()) == stock and stock[1], (recorded, stock)
"""


def test_torch_compile_traces_none_of_our_wrappers(plain_environment):
    done = subprocess.run([sys.executable, "-c", COMPILED], env=plain_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_wrapped_symptom_is_still_a_symptom():
    wrapped = OSError("could not sync")
    assert not is_symptom(wrapped)
    wrapped.__cause__ = RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    assert is_symptom(wrapped)
    assert not is_symptom(RuntimeError("S3: Connection reset by peer"))


def test_a_job_runs_on_when_the_watchdog_cannot_start(monkeypatch, capsys):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    unstall.apply()
    assert fit().global_step == 6
    assert "runs without the watchdog" in capsys.readouterr().err
    assert not [thread for thread in threading.enumerate() if "unstall" in thread.name]


def test_a_job_runs_on_when_its_monitor_is_killed_and_revert_leaves_nothing():
    unstall.apply(on_stall="exit")
    fit()
    os.kill(monitor_pid(session.recorder.folder), signal.SIGKILL)
    assert fit().global_step == 6
    assert session.recorder.fields[record.BATCHES_DONE] == 12
    unstall.revert()
    assert not [thread for thread in threading.enumerate() if "unstall" in thread.name]


def test_jobs_and_attempts_on_one_node_keep_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(node_folder, "SHARED_MEMORY", tmp_path / "shm")
    monkeypatch.setattr(node_folder, "LOCAL_DISK", tmp_path)

    def join(job, rank):
        with node_folder.joined(job, 0, rank) as (folder, _):
            files = Files.of(folder, rank)
            files.record.touch()
            os.mkfifo(files.control)
            return folder, os.open(files.control, os.O_RDWR)

    (first, fifo_0), (same, fifo_1), (other_job, fifo_2) = join("a", 0), join("a", 1), join("b", 2)
    assert first == same != other_job
    os.close(fifo_0)
    restarted, fifo_3 = join("a", 0)  # while rank 1 of the first attempt lingers
    assert restarted != first
    for fifo in (fifo_1, fifo_2, fifo_3):
        os.close(fifo)
    after_all_died, fifo = join("a", 5)
    os.close(fifo)
    assert after_all_died not in (first, restarted)


def test_one_monitor_leads_a_check_and_earlier_checks_are_ignored(tmp_path):
    Exchange(str(tmp_path), "job").open()
    one, two, stranger = (Exchange(str(tmp_path), job) for job in ("job", "job", "another"))
    assert one.opened_by_another() is None
    assert (one.open(), two.open(), two.opened_by_another(), stranger.opened_by_another()) == (2, None, 2, None)
    two.write_answer(2, "two", Answer([snapshot(8, 16)], has_noticed=True))
    one.read_answers(2, answers := {})
    assert answers["two.json"] == ([snapshot(8, 16)], True, False)


def test_a_monitor_that_starts_during_a_check_takes_part_in_it(tmp_path):
    leader = Exchange(str(tmp_path), "job")
    assert leader.undecided() is None
    assert leader.open() == Exchange(str(tmp_path), "job").undecided() == 1
    leader.write_decision(1, {})
    assert Exchange(str(tmp_path), "job").undecided() is None


def test_a_check_that_was_tidied_away_is_not_waited_for(tmp_path):
    leader = Exchange(str(tmp_path / "reports"), "job")
    check = leader.open()
    assert leader.read_decision(check) is None
    leader.tidy()
    assert leader.read_decision(check) == {}


def test_a_moving_node_lists_one_shared_folder_every_two_seconds(tmp_path, monkeypatch):
    about = {"world": 2, "nodes": 2, "devices": 1, "children": [], "job": "job", "pid": os.getpid()}
    files = Files.of(tmp_path, 0)
    os.mkfifo(files.control)
    fields = Record.create(files.record, about | {"settings": {"report_dir": str(tmp_path / "shared")}}).fields
    fields[record.PHASE] = record.Phase.STEP
    calls, clock, tick = [], SimpleNamespace(now=0.0), Node.tick

    def a_step_in_each_tick(node, seconds):
        clock.now += seconds
        fields[record.MARKS] += 1
        fields[record.LEAVING] = record.Leaving.UNWATCHED if clock.now > 60 else 0
        tick(node, 0)

    def noting(call):
        return lambda path, *flags: calls.append(clock.now) or call(path, *flags)

    monkeypatch.setattr(Node, "tick", a_step_in_each_tick)
    monkeypatch.setattr(node, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: 0))
    monkeypatch.setattr(
        exchange, "os", SimpleNamespace(**vars(os) | {f.__name__: noting(f) for f in (os.open, os.listdir)})
    )
    with open(os.open(files.control, os.O_RDONLY | os.O_NONBLOCK)):
        Monitor(tmp_path).run()
    assert [moment for moment in calls if moment > 0] == list(range(2, 61, 2))


def test_a_stuck_file_system_does_not_hold_the_monitor():
    release, bounded = threading.Event(), Bounded(0.05)
    assert bounded(release.wait) is None and bounded(lambda: 1) is None
    release.set()


def attempt(number, first, last, saved=False):
    return Attempt("job", "17", number, "missing_rank", first, last, saved)


def test_a_stall_that_recurs_after_as_many_steps_is_pointed_out():
    assert "about 54,010 steps after" in attempts.recurrence([attempt(2, 50000, 104010), attempt(1, 0, 54000)])
    assert "at step 70" in attempts.recurrence([attempt(2, 50, 70), attempt(1, 0, 70)])
    assert attempts.recurrence([attempt(2, 50, 90), attempt(1, 0, 70)]) == ""


def test_checkpoints_that_the_job_never_resumes_from_are_no_progress():
    assert attempts.without_progress([attempt(number, 0, 20, saved=True) for number in (3, 2, 1)]) == 3
    assert attempts.without_progress([attempt(3, 0, 20, saved=True), attempt(2, 0, 20, True), attempt(1, 0, 9)]) == 0


def test_it_gives_up_only_on_restarts_that_got_nowhere(tmp_path):
    settings = WatchSettings(on_stall="exit")
    for each in (attempt(1, 0, 70, saved=True), attempt(2, 50, 70), attempt(3, -1, 0), attempt(4, 50, 60)):
        (tmp_path / str(each.number)).mkdir()
        (tmp_path / str(each.number) / attempts.FILE).write_text(json.dumps({"format": 1, **asdict(each)}))
    found = attempts.earlier(str(tmp_path), "job")
    assert attempts.without_progress(found) == 3 and not attempts.is_hopeless(found[1:], settings, "17", None)
    assert attempts.without_progress([attempt(5, -1, 0), *found]) == 1
    launch = {"command": "job", "submission": "17", "restarts": 4}
    for difference in ({"restarts": 2}, {"restarts": None}, {"command": "another"}, {"submission": "18"}):
        attempts.refuse_hopeless_restart(str(tmp_path), settings, launch | difference, speak=False)
    with pytest.raises(SystemExit) as refusal:
        attempts.refuse_hopeless_restart(str(tmp_path), settings, launch, speak=False)
    assert refusal.value.code == GAVE_UP_STATUS


def test_diagnose_reads_one_incident_of_a_report_folder():
    files = [f"{folder}/{name}" for folder in ("r/0101", "r/0102") for name in ("report.json", "stacks.txt")]
    kept, notes = one_incident(["slurm.out", *files, "r/0103/recovered.json", "r/0103/stacks.txt"])
    assert kept == ["slurm.out", "r/0102/report.json"] and "Of 3 watchdog reports" in notes[0]
