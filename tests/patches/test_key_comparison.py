"""Which answers prove that ranks log different keys, and how the ranks' answers are gathered. No trainer runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from unstall.key_guard.comparison import BLOCKED, FINISHED, FROM_CPP, UNKNOWN, Answer, Call, compare
from unstall.key_guard.roll_call import Question, RollCall
from unstall.ranks.store import Store

A, B = (Call("ALLREDUCE", 4, f"'{key}', each step", "mean of torch.float32", "model.py:7") for key in "ab")


@pytest.mark.parametrize(
    ("other", "is_proof"),
    [
        (Answer(A._replace(site="model.py:9"), (A.key,)), False),
        (Answer(B, (B.key,)), False),
        (Answer(B, (A.key, B.key)), True),
        (Answer(A._replace(how="sum of torch.float32"), (A.key,)), False),
        (Answer(A._replace(size=8, how="mean of torch.float64"), (A.key,)), True),
        (Answer(Call("ALLREDUCE", 4), (A.key,)), False),
        (Answer(Call("ALLREDUCE", 40)), True),
        (Answer(Call("BROADCAST", 4)), True),
        (Answer(Call(FROM_CPP)), True),
        (Answer(Call(BLOCKED)), True),
        (Answer(Call(FINISHED)), False),
        (Answer(Call(UNKNOWN)), False),
    ],
)
def test_what_counts_as_proof(other, is_proof):
    assert compare({0: Answer(A, (A.key,)), 1: other}, 2, "now").is_proof == is_proof


def test_among_many_ranks_the_one_that_differs_is_found_although_the_rest_never_come():
    store, keys = Store(torch.distributed.HashStore(), "test"), (A.key, B.key)
    calls = [RollCall(store, rank, 48, lambda question: Answer(A, keys)) for rank in range(48)]
    try:
        comparison = calls[30].meet(Question("world", 9, 0, 30, B, {}), range(48), Answer(B, keys), "now", limit=120)
    finally:
        with ThreadPoolExecutor(48) as ranks:
            list(ranks.map(lambda call: call.leave(None), calls))
    assert comparison.is_proof and comparison.error().suspect_ranks == [30]
    assert "rank 30: 'b'" in str(comparison.error()) and "ranks 0-29, 31-47: 'a'" in str(comparison.error())
