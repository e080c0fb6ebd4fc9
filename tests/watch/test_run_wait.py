"""`unstall run --wait` stands between a launcher and a command, and returns only once a crash has its verdict."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import watched_jobs
from watching import reports_under

from loopback import free_port

WAIT = [Path(sys.executable).with_name("unstall"), "run", "--wait", "--"]
# Real-time signals queue, so one that is sent twice arrives twice.
FIRST, LAST = signal.SIGRTMIN, signal.SIGRTMIN + 1
PRINTS_ITS_SIGNALS = """
import os, signal, sys
if sys.argv[1:]:
    os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGRTMIN + 1:
    print(int(number), flush=True)
"""


@contextmanager
def started(command, environment, **options):
    """In a process group of its own, which is killed at the end as a container's processes are."""
    with subprocess.Popen(command, env=environment, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("script", "status"), [("true", 0), ("exit 175", 175), ("kill -KILL $$", -9), ("kill -INT $$", -2)]
)
def test_it_ends_as_its_command_does(plain_environment, script, status):
    done = subprocess.run(
        [*WAIT, "sh", "-c", f"cat; {script}"],
        env=plain_environment,
        input=b"x",
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )
    assert (done.returncode, done.stdout, done.stderr) == (status, b"x", b"")


def test_a_missing_command_is_named_once(plain_environment):
    done = subprocess.run([*WAIT, "no-such-command"], env=plain_environment, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("cannot run 'no-such-command'") == 1


def test_the_command_inherits_the_same_signal_masks_as_without_it(plain_environment):
    masks = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    with_it, without = (
        subprocess.check_output(["nohup", *run, *masks], env=plain_environment) for run in (WAIT, WAIT[:2])
    )
    assert with_it == without


@pytest.mark.parametrize(
    ("send", "number", "arguments"),
    [
        (os.kill, signal.SIGTERM, []),
        (os.kill, signal.SIGINT, []),
        (os.killpg, FIRST, []),
        (os.killpg, FIRST, ["in a group of its own"]),
    ],
)
def test_the_command_gets_each_signal_once(plain_environment, send, number, arguments):
    command = [*WAIT, sys.executable, "-S", "-c", PRINTS_ITS_SIGNALS, *arguments]
    with started(command, plain_environment, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == "ready\n"
        parent.send_signal(signal.SIGUSR1)  # once this has been passed on, the parent is all set up
        assert int(parent.stdout.readline()) == signal.SIGUSR1
        send(parent.pid, number)
        parent.send_signal(LAST)
        assert (parent.communicate(timeout=60)[0], parent.returncode) == (f"{number:d}\n", 0)


def test_the_command_does_not_outlive_a_killed_parent(plain_environment):
    with started([*WAIT, "sh", "-c", "echo; exec sleep 1000"], plain_environment, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        assert parent.communicate(timeout=60)[0] == ""  # which ends when nobody holds the pipe


def job(name, environment):
    path = os.pathsep.join([os.path.dirname(watched_jobs.__file__), *sys.path])
    Path("job.py").write_text(f"import watched_jobs; watched_jobs.fit({name!r}, 2)")
    return [*WAIT, sys.executable, "job.py"], environment | {"PYTHONPATH": path}


@pytest.mark.slow
def test_the_verdict_on_a_killed_command_is_out_when_it_returns(tmp_path, plain_environment):
    with started(*job("KilledOnRankZero", plain_environment)) as parent:
        assert parent.wait(300) == -signal.SIGKILL
        assert [(r["kind"], r["suspect_ranks"]) for r in reports_under(tmp_path)] == [("rank_crashed_first", [0])]


@pytest.mark.slow
def test_with_a_parent_for_each_rank_the_first_to_return_has_the_verdict(tmp_path, plain_environment):
    """As under srun. The other rank lives on, and so the monitor stays."""
    command, environment = job("KilledWhileItsPeerWaits", plain_environment)
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with (
        started(command, environment | {"LOCAL_RANK": "0"}),
        started(command, environment | {"LOCAL_RANK": "1"}) as one,
    ):
        assert one.wait(100) == -signal.SIGKILL
        assert [r["suspect_ranks"] for r in reports_under(tmp_path)] == [[1]]
