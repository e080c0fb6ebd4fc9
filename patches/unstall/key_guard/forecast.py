"""Predicts a group's next call from its earlier ones."""

from collections.abc import Hashable
from dataclasses import dataclass, field

_MOST_CONTEXTS = 1 << 14


@dataclass
class _Streak:
    """The run of equal calls that one context has been followed by."""

    reduction: Hashable
    length: int = 1
    ended_by: dict[tuple[Hashable, int], Hashable] = field(default_factory=dict)
    """What followed earlier streaks, by their reduction and length."""


class Forecast:
    """A call's context is the last logged reduction, and the number of other calls since.

    The prediction is what followed this context last time, unless a streak of the present length once ended here. So
    "every tenth step" is learnt too. It depends on nothing but the calls, so ranks that made the same calls agree.
    """

    def __init__(self) -> None:
        self._streaks: dict[Hashable, _Streak] = {}
        self._context: tuple[Hashable, int] = None, 0

    def observe(self, reduction: Hashable) -> bool:
        """Learn from the next call, and return whether it was predicted. None stands for a call that reduces no key."""
        context = self._context
        self._context = (context[0], context[1] + 1) if reduction is None else (reduction, 0)
        streak = self._streaks.get(context)
        if streak is None:
            if reduction is not None:
                if len(self._streaks) >= _MOST_CONTEXTS:
                    self._streaks.clear()
                self._streaks[context] = _Streak(reduction)
            return reduction is None
        so_far = streak.reduction, streak.length
        predicted = streak.ended_by.pop(so_far, streak.reduction)
        if reduction == streak.reduction:
            streak.length += 1
        else:
            streak.ended_by[so_far] = streak.reduction = reduction
            streak.length = 1
        return reduction == predicted
