"""The three candidate causes of the reported hang, as faults in a job of four ranks on two nodes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freezing.job import STRUCK
from injecting.injector import EVERY_RANK, fail_at

CANDIDATES = ("send_limit", "link_error", "stuck_gpu")
STEP = 3
STUCK_RANK = 1
SENDER, RECEIVER = 3, 0  # the first link of the loss's broadcast, which crosses nodes
SENDS = "sends"
"""The file that holds the age of rank 0's connection."""
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Callbacks:
    """Makes a rank's callbacks: a journal, and the candidate's fault if there is one."""

    candidate: str | None
    folder: Path
    fabric: Path
    sends_left: int
    keeps_a_journal: bool
    """It reads each step's loss, so a patched job would hang there and not in a place of its own."""

    def __call__(self) -> list[Any]:
        import nullgpu
        from injecting import link_faults, torch_faults
        from injecting.callback import InjectingCallback
        from recovery_faults import Journal

        journal = [Journal(self.folder)] if self.keeps_a_journal else []
        if self.candidate is None:
            return journal
        aged = link_faults.NearTheSendLimit(self.fabric, self.sends_left, self._note_sends)
        faults = {
            "send_limit": [fail_at(EVERY_RANK, STEP, aged)],
            "link_error": [
                fail_at(SENDER, STEP, link_faults.FailASend(self.fabric), place="loss_broadcast"),
                fail_at(RECEIVER, STEP, torch_faults.cut_the_next_ring, place="loss_broadcast"),
            ],
            "stuck_gpu": [fail_at(STUCK_RANK, STEP, torch_faults.wedge_a_kernel, place="loss_broadcast")],
        }[self.candidate]
        prepare = fail_at(EVERY_RANK, STEP, torch_faults.use_rings, lambda at: (self.folder / STRUCK).touch())
        # Ranks that pass the cut broadcast go on to collectives which the others' hosts never reach.
        let_hosts_part = fail_at(EVERY_RANK, STEP, lambda at: nullgpu.set_grace(_GRACE_SECONDS), place="loss_broadcast")
        parting = [] if self.candidate == "send_limit" else [let_hosts_part]
        return [*journal, InjectingCallback(prepare, *parting, *faults)]

    def _note_sends(self, sends: int) -> None:
        if os.environ["RANK"] == "0":
            (self.folder / SENDS).write_text(str(sends))
