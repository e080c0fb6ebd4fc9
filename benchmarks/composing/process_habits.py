"""What a program does as a process: slow work, signals, children and threads."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from random import Random
from typing import Any

import torch

from composing.habit import Habit
from composing.run import Run


class WorksOnOneRank(Habit):
    """Once. The longest outlasts the time after which a quiet step gets a line."""

    chance = 0.2

    def choose(self, random: Random) -> None:
        self.rank = random.choice([0, 0, self.shape.job.ranks - 1])
        self.seconds = random.choices([0.2, 2, 12], [20, 4, 1])[0]

    def act(self, run: Run) -> None:
        if run.rank == self.rank and self.seconds:
            run.folder.mkdir(exist_ok=True)
            torch.save(run.module.state_dict(), run.folder / "samples.pt")
            time.sleep(self.seconds)
            self.seconds = 0


class HandlesASignal(Habit):
    """It sets its handler before the run or in a hook, and raises the signal afterwards."""

    chance = 0.2
    family = "main thread"

    def choose(self, random: Random) -> None:
        self.signal = random.choice(["SIGURG", "SIGURG", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH", "SIGTERM"])
        self.sets_it_first = random.random() < 0.6
        self.heard = 0

    def _handle(self, *args: Any) -> None:
        self.heard += 1

    def before(self, run: Run, options: dict[str, Any]) -> None:
        if self.sets_it_first:
            signal.signal(signal.Signals[self.signal], self._handle)

    def act(self, run: Run) -> None:
        if not self.sets_it_first:
            signal.signal(signal.Signals[self.signal], self._handle)

    def after(self, run: Run) -> None:
        is_still_set = signal.getsignal(signal.Signals[self.signal]) == self._handle
        if is_still_set:
            signal.raise_signal(signal.Signals[self.signal])
        run.note(self.signal, (is_still_set, self.heard))


class WaitsForItsChildren(Habit):
    def act(self, run: Run) -> None:
        run.note("a child's status", subprocess.run(["sh", "-c", "exit 3"]).returncode)

    def after(self, run: Run) -> None:
        deadline = time.monotonic() + 10
        try:
            while time.monotonic() < deadline:
                os.waitpid(-1, os.WNOHANG)
                time.sleep(0.02)
        except ChildProcessError:
            return
        run.note("a child never ends", True)


class ForksAHelper(Habit):
    """The helper fails, and the program goes on."""

    chance = 0.06

    def act(self, run: Run) -> None:
        helper = multiprocessing.get_context("fork").Process(target=open, args=["no such file"])
        helper.start()
        helper.join()
        run.note("the helper's status", helper.exitcode)


class UsesAThread(Habit):
    """The thread dies of an exception, and the program goes on."""

    chance = 0.06

    def act(self, run: Run) -> None:
        upload = threading.Thread(target=open, args=["no such file"])
        upload.start()
        upload.join()


class TrainsInAThread(Habit):
    chance = 0.06
    family = "main thread"

    def before(self, run: Run, options: dict[str, Any]) -> None:
        run.in_a_thread = True


class LoadsInAWorker(Habit):
    chance = 0.05

    def before(self, run: Run, options: dict[str, Any]) -> None:
        run.loader_options["num_workers"] = 1
