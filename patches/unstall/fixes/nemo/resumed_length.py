"""After a resume, NeMo's sampler gives as its length the batches that remain, while Lightning goes on counting from the
start of the run. Resumed at step s of n, the epoch ends at step n - s, and the samples from step s on are used again.
Resumed within `val_check_interval` of the data's end, Lightning refuses to start.

The length now counts the consumed batches too, so it is that of an unbroken run.
"""

import copy
from collections.abc import Callable
from typing import Any

from unstall.engine import Patch
from unstall.fixes.nemo import NEMO, SOURCE, WITH_NLP_GPT
from unstall.fixes.reviewed import reviewed

_MODULE = "nemo.collections.nlp.data.language_modeling.megatron.data_samplers"


def _length(original: Callable[[Any], int], sampler: Any) -> int:
    if type(sampler).__name__ == "MegatronPretrainingSampler":  # the others go round their data in epochs
        sampler = copy.copy(sampler)
        sampler.consumed_samples = 0
    return original(sampler)


PATCH = Patch(
    name="resumed_length",
    layer="survive",
    why="A resumed job ends its epoch early and repeats samples, or near the end of its data cannot start.",
    does="Gives a resumed job's sampler the length of an unbroken run's.",
    library=NEMO,
    needed_in=WITH_NLP_GPT,
    targets=(reviewed(f"{_MODULE}:BaseMegatronSampler.__len__", _length),),
    upstream=f"{SOURCE}/collections/nlp/data/language_modeling/megatron/data_samplers.py#L81",
    drop_when="NeMo is 2.6 or later",
)
