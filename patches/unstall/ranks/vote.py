"""Let all ranks agree on something through one all-reduce, without a wait for the current step."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from unstall.device.lazy_torch import torch
from unstall.device.scalars import Download


class Vote:
    """One all-reduce on the world group. Each question's result is the highest answer that any rank gave.

    Every rank must put the same questions in the same order. An answer is a boolean, a whole number, or a tensor on
    `device` that holds one. Reading a result waits for the all-reduce, but not for work that was queued after it.
    """

    def __init__(self, answers: Mapping[Hashable, int | torch.Tensor], device: torch.device) -> None:
        tally = torch.zeros(len(answers), dtype=torch.int32, device=device)
        for slot, answer in enumerate(answers.values()):
            if isinstance(answer, torch.Tensor):
                tally[slot].copy_(answer)
            elif answer:
                tally[slot].fill_(int(answer))
        torch.distributed.all_reduce(tally, op=torch.distributed.ReduceOp.MAX)
        self._questions, self._tally = list(answers), tally
        self._download = Download([tally]) if tally.is_cuda else None

    def highest(self, question: Hashable) -> int:
        """Return 0 for a question that was not put."""
        tally = self._download.lists()[0] if self._download else self._tally.tolist()
        return tally[self._questions.index(question)] if question in self._questions else 0

    def carried(self, question: Hashable) -> bool:
        """Return whether any rank said yes."""
        return self.highest(question) > 0
