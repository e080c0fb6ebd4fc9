"""What the patches load into a rank that has no fault."""

import sys

import unstall
from ranks import results
from toys import Toy, fit


def train_with_everything_on(rank, folder):
    unstall.apply()
    model = Toy(lambda module, loss: module.log("loss", loss, prog_bar=True, sync_dist=True))
    fit(model, devices=2, strategy="ddp", validate=True, enable_checkpointing=True, default_root_dir=folder)
    return list(sys.modules)


def test_a_healthy_rank_imports_neither_the_diagnoser_nor_the_monitor(tmp_path):
    for modules in results(train_with_everything_on, 2, tmp_path):
        assert any(name.startswith("unstall.watch.inside") for name in modules)
        assert [name for name in modules if name.startswith(("unstall.diagnose", "unstall.watch.monitor"))] == []
