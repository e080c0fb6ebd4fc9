"""Raises before a logged value's reduction goes wrong, and only on proof.

A group's calls pair up by their order. Ranks predict the next call, and use the store only on a misprediction. A rank
that logs an extra key, or leaves one out, mispredicts. It then pauses before that call, and learns which call each peer
makes under the same number. There are three outcomes:

- The calls are the same: it goes on.
- They cannot pair, or a key meets a different one that the same rank also logs: it raises RanksDisagree.
- They differ and yet pair: it goes on, with one warning for the job. It checks its next call too, since a rank that has
  skipped a key can pair once by chance.

A pause waits for the peers' hosts, never for a device. A long pause proves nothing.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unstall import messages
from unstall.device.lazy_torch import torch
from unstall.device.no_compile import keep_from_compiler, with_its_callees
from unstall.engine.binding import Binding, Slot
from unstall.engine.patch import Target
from unstall.errors import RanksDisagree
from unstall.key_guard.comparison import BLOCKED, FINISHED, FROM_CPP, UNKNOWN, Answer, Call, Comparison
from unstall.key_guard.deadlock import DeadlockCheck
from unstall.key_guard.forecast import Forecast
from unstall.key_guard.numbering import Numbering, can_number, is_numbered
from unstall.key_guard.roll_call import Question, RollCall
from unstall.ranks import hook, responsive_sync
from unstall.ranks.methods import DDP_BUFFERS, Method
from unstall.ranks.store import attempt_store

_HISTORY = 4096  # CUDA queues about 1,024 launches, so no host is further than this ahead of a peer
_MOST_KEYS_IN_AN_ANSWER = 1024
# A logged reduction waits for every peer in stock too. Another call may be asynchronous, and a peer may need this rank
# to get past it.
_LONGEST_PAUSE_FOR_A_KEY, _LONGEST_OTHER_PAUSE = 120.0, 5.0
# Asking takes a quarter of a second or more, which a job whose ranks always differ must not pay every step.
_QUESTIONS_IN_A_ROW, _SECONDS_TO_EARN_A_QUESTION = 8, 60.0

_has_warned = False


class Reduction(NamedTuple):
    """The logged value whose code is running."""

    key: str
    operator: str
    """Such as "mean". Empty for a torchmetrics object."""


@dataclass
class _Group:
    """What the guard knows of one process group."""

    group: Any
    channel: hook.Channel
    first_number: int
    """Calls before this one were not seen."""
    history: deque[tuple[int, Call]] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    forecast: Forecast = field(default_factory=Forecast)
    repeat: int = 0
    """How many earlier entries of `history` have the same number as its last."""
    paused_at: Question | None = None
    difference: Comparison | None = None
    """Set while the ranks' latest calls differ in their keys and yet pair. It is the first such comparison."""


class KeyGuard:
    """One rank's guard for one run. Every rank must create it just after the same collective, and `close` it."""

    def __init__(self, when: Callable[[], str], uses_cuda: bool) -> None:
        """`when` describes the present moment for a message, such as "in training at step 4"."""
        self._when, self._rank, self._thread = when, torch.distributed.get_rank(), threading.get_ident()
        self._numbering, self._deadlock = Numbering(), DeadlockCheck(self._rank)
        self._groups: dict[str, _Group] = {}
        self._sites: dict[str, str] = {}  # by key
        self._keys_met: dict[str, Comparison] = {}  # other ranks' keys that one of ours was reduced with
        self._reduction: Reduction | None = None
        self._is_first_call = False  # of that reduction
        self._questions_left, self._counted_at = float(_QUESTIONS_IN_A_ROW), time.monotonic()
        self._gradients_group: Any = None
        self._backward: Binding | None = None
        self._undo = ExitStack()
        self.watch(None)
        store, world_size = attempt_store("keys"), torch.distributed.get_world_size()
        self._roll_call = RollCall(store, self._rank, world_size, self._answer)
        keep_from_compiler(Numbering.pause, KeyGuard._run_backward, KeyGuard._announce_gradients)
        hook.subscribe(self._listener, first=True)
        self._undo.callback(hook.unsubscribe, self._listener)
        for binding in responsive_sync.bind() if uses_cuda else ():
            self._undo.callback(binding.undo)

    def close(self, failed: bool) -> None:
        is_known = not failed and self._numbering.is_reliable and torch.distributed.is_initialized()
        made = {name: self._numbering.made(each.group) for name, each in self._groups.items()} if is_known else None
        self._undo.close()
        self._roll_call.leave(made)
        # The roll call refers back to us, and such a cycle would keep the groups and their store alive until Python
        # collects it. A program that destroys its process group and makes another would meet the old store's keys.
        self._groups.clear()
        self._gradients_group = None
        del self._roll_call

    def watch(self, group: Any) -> None:
        """Check this group's calls from now on. None is the world."""
        group = group or torch.distributed.group.WORLD
        if isinstance(group, torch.distributed.ProcessGroup) and can_number(group):
            channel = hook.channel_of(group)
            if channel.name not in self._groups:
                self._groups[channel.name] = _Group(group, channel, self._numbering.made(group) + 1)
                hook.ask_again()

    def add_key(self, key: str, site: str) -> None:
        """Note that this rank logs `key`, at this file and line."""
        self._sites.setdefault(key, site)
        if key in self._keys_met:
            raise self._keys_met[key].error()

    def reduce(self, reduction: Reduction, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, whose collectives reduce a logged value."""
        outer, self._reduction, self._is_first_call = self._reduction, reduction, True
        try:
            return function(*args)
        except RanksDisagree:
            raise
        except RuntimeError as error:  # a peer that had finished made no matching call after all, and has gone
            for each in self._groups.values():
                if each.difference and each.difference.has(FINISHED):
                    raise each.difference.error() from error
            raise
        finally:
            self._reduction = outer

    def before_gradients(self, group: Any) -> None:
        """Say that DDP reduces its gradients in `group` during the next backward pass.

        That is announced only when the pass starts, since the program's hooks may make other calls until then.
        """
        self._gradients_group = group
        if self._backward is None:
            self._backward = Binding(Slot(torch.autograd, "backward"), Target("backward", self._run_backward))
            self._undo.callback(self._backward.undo)

    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        group, self._gradients_group = self._gradients_group, None
        if group is not None:
            with_its_callees(self._announce_gradients)(group)
        return original(*args, **kwargs)

    def _announce_gradients(self, group: Any) -> None:
        """If the last such pass issued nothing, its announcement still stands.

        Ranks may differ in how many of those they make, as with a detached loss and uneven data.
        """
        for each in self._groups.values():
            if each.group is group:
                announcement = self._numbering.made(group) + 1, Call(FROM_CPP)
                if not each.history or each.history[-1] != announcement:
                    self._before_call(each, Call(FROM_CPP), None)

    def _listener(self, group: Any, method: Method, channel: hook.Channel) -> hook.Listener | None:
        if not is_numbered(method):
            return with_its_callees(self._numbering.pause) if can_number(group) else None
        watched = self._groups.get(channel.name)
        if watched is None or watched.group is not group:
            return None
        operation = FROM_CPP if method.name == DDP_BUFFERS else method.operation
        has_one_size = operation != "ALLTOALL"

        def before_call(args: tuple[Any, ...]) -> None:
            tensor, reduction = method.tensor(args), self._reduction
            size = tensor.numel() * tensor.element_size() if has_one_size and isinstance(tensor, torch.Tensor) else 0
            if reduction is None or threading.get_ident() != self._thread:
                return self._before_call(watched, Call(operation, size), None)
            how = f"{reduction.operator} of {tensor.dtype}" if reduction.operator and size else ""
            call = Call(operation, size, reduction.key, how, self._sites.get(reduction.key, "an earlier run's line"))
            # Ranks that agree on a reduction's first call agree on the rest.
            is_first_call, self._is_first_call = self._is_first_call, False
            self._before_call(watched, call, (reduction.key, how) if is_first_call else None)

        return with_its_callees(before_call)

    def _before_call(self, group: _Group, call: Call, to_predict: tuple[str, str] | None) -> None:
        number = self._numbering.made(group.group) + 1
        group.repeat = group.repeat + 1 if group.history and group.history[-1][0] == number else 0
        group.history.append((number, call))
        if threading.get_ident() == self._thread and (not group.forecast.observe(to_predict) or group.difference):
            self._act_on(group, self._compare_with_peers(group, number, call))

    def _compare_with_peers(self, group: _Group, number: int, call: Call) -> Comparison | None:
        now = time.monotonic()
        earned = (now - self._counted_at) / _SECONDS_TO_EARN_A_QUESTION
        self._questions_left, self._counted_at = min(_QUESTIONS_IN_A_ROW, self._questions_left + earned), now
        if self._questions_left < 1 or not self._numbering.is_reliable:
            return None
        channel, limit = group.channel, _LONGEST_PAUSE_FOR_A_KEY if call.key else _LONGEST_OTHER_PAUSE
        question = Question(channel.name, number, group.repeat, self._rank, call, self._deadlock.calls_made())
        group.paused_at = question
        try:
            comparison = self._roll_call.meet(question, channel.members, self._with_keys(call), self._when(), limit)
        finally:
            group.paused_at = None
        if comparison:
            self._questions_left -= 1
        return comparison

    def _act_on(self, group: _Group, comparison: Comparison | None) -> None:
        global _has_warned
        earlier, group.difference = group.difference, None
        if comparison is None:
            return
        if earlier and comparison.cannot_pair and not comparison.has(BLOCKED):
            raise earlier.error()
        if comparison.is_proof:
            raise comparison.error()
        if comparison.differs_in_keys:
            group.difference = earlier or comparison
            my_key = group.history[-1][1].key
            if my_key:
                self._keys_met |= dict.fromkeys(comparison.keys - {my_key}, comparison)
            if not _has_warned and self._roll_call.is_first_to("warn"):
                messages.warn(comparison.warning())
            _has_warned = True

    def _answer(self, question: Question) -> Answer | None:
        """Runs in the roll call's thread. Returns None until this rank's call is known."""
        call = self._call_for(question) if self._numbering.is_reliable else Call(UNKNOWN)
        if call is None and self._deadlock.is_blocked_on(question.asker, question.calls_made):
            call = Call(BLOCKED if question.call.key else UNKNOWN)  # only a logged reduction is sure to block the asker
        return None if call is None else self._with_keys(call)

    def _call_for(self, question: Question) -> Call | None:
        group = self._groups.get(question.group)
        if group is None:  # this rank has logged nothing there, so it keeps no history
            is_past = self._deadlock.calls_made().get(question.group, 0) > question.calls_made.get(question.group, 0)
            return Call(UNKNOWN) if is_past else None
        paused_at = group.paused_at
        if paused_at and paused_at.number == question.number:
            # An announcement may come to nothing. Any other call is sure, however many of those came before it.
            both_are_sure = FROM_CPP not in (paused_at.call.operation, question.call.operation)
            if both_are_sure or paused_at.repeat == question.repeat:
                return paused_at.call
        if self._numbering.made(group.group) < question.number:  # before the history, which is written first
            return None
        history = list(group.history)
        if question.number < (history[0][0] if len(history) == _HISTORY else group.first_number):
            return Call(UNKNOWN)
        # Several can share a number, as when a backward pass is announced and issues nothing. The last was made.
        calls = [call for number, call in history if number == question.number] or [Call(FROM_CPP)]
        return next((call for call in calls if call.without_site() == question.call.without_site()), calls[-1])

    def _with_keys(self, call: Call) -> Answer:
        return Answer(call, tuple(self._sites)[-_MOST_KEYS_IN_AN_ANSWER:])
