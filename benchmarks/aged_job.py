"""One rank of reproduce_hang.py: the training script, with each collective tied to a real send of the loaded libnccl.

That tie is injected. A job on one node uses no InfiniBand.
"""

import faulthandler
import json
import os
import signal
from pathlib import Path
from typing import Any

from ib_connection import LIMIT, Connection
from unstall.nccl import library, pin

SCRIPT = Path(__file__).resolve().parents[1] / "train" / "megatron_gpt_pretraining.py"
AGED_AT_STEP = 3


def main(out: Path, fabric: Path, sends_left: int) -> None:
    pin.load()  # as the script does, since this file imports torch before it
    from lightning_api import Callback, Trainer
    from nullgpu import control

    nccl = library.loaded()
    assert nccl is not None
    connection = Connection(nccl.path, fabric)
    state = {"pid": os.getpid(), "nccl": str(nccl.version), "steps": 0, "sends": 0, "refused": False}

    def publish(rank: int, **changes: Any) -> None:
        state.update(changes, sends=connection.sends)
        partial = out / f"rank{rank}.partial"
        partial.write_text(json.dumps(state))
        partial.replace(partial.with_suffix(".json"))

    class OverInfiniBand(Callback):
        def on_train_start(self, trainer: Trainer, *args: Any) -> None:
            self.rank = trainer.global_rank
            self.stacks = open(out / f"rank{self.rank}.stack", "w")  # noqa: SIM115
            faulthandler.register(signal.SIGUSR2, self.stacks, all_threads=False)
            control.set_network(self.deliver)

        def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
            if trainer.global_step == AGED_AT_STEP:
                connection.age(LIMIT - sends_left)
            publish(self.rank, steps=trainer.global_step)

        def on_train_end(self, trainer: Trainer, *args: Any) -> None:
            publish(self.rank, steps=trainer.global_step)

        def deliver(self) -> bool:
            if not state["refused"] and not connection.send(1):  # the receive stays posted, as it would for real
                publish(self.rank, refused=True)
            return not state["refused"]

    stock_fit = Trainer.fit

    def fit(trainer: Trainer, model: Any) -> None:
        trainer.callbacks.insert(0, OverInfiniBand())
        stock_fit(trainer, model)

    Trainer.fit = fit
    exec(compile(SCRIPT.read_text(), SCRIPT, "exec"), {"__name__": "__main__", "__file__": str(SCRIPT)})


if __name__ == "__main__":
    main(Path(os.environ["AGED_OUT"]), Path(os.environ["AGED_FABRIC"]), int(os.environ["AGED_SENDS_LEFT"]))
