"""Logged keys that differ between ranks, through real Lightning, on gloo and on NCCL."""

import inspect
import os
import threading
import time

import pytest
import torch
import torchmetrics
from packaging.version import Version

import unstall
from lightning_api import LambdaCallback, pl
from probe import RecordingLogger
from ranks import HANG_SECONDS, launch, results
from toys import Toy, batches, fit, fit_counting_syncs
from unstall.errors import RanksDisagree
from unstall.key_guard import guard
from unstall.ranks.store import Store

WATCHERS = ["watchdog", "first_error"]  # the guard must work without them
TRUE_VALUES = {"small": 1.0, "large": 100.0}


class Scripted(Toy):
    """Calls `script(module, hook, batch_idx)` from each hook that can log."""

    def __init__(self, script):
        super().__init__()
        self.script, self.mean, self.other_mean = script, torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.script(self, "train", batch_idx)
        return self.layer(batch).square().mean()

    def on_before_backward(self, loss):
        self.script(self, "before_backward", None)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.script(self, "train_end", batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.script(self, "val", batch_idx)

    def on_validation_epoch_end(self):
        self.script(self, "val_epoch", None)

    def on_train_epoch_end(self):
        self.script(self, "train_epoch", None)


def train(script, accelerator, ranks, logger, validation, model=Scripted, **settings):
    quiet = {"enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}
    schedule = {"max_epochs": 2, "log_every_n_steps": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    trainer = pl.Trainer(
        accelerator=accelerator, devices=ranks, strategy="ddp", logger=logger, **quiet | schedule | settings
    )
    trainer.fit(model(script), batches(6), validation)
    return trainer


def log(module, *keys, **options):
    for key in keys:
        module.log(key, TRUE_VALUES[key], sync_dist=True, **options)


def extra_key(module, hook, step):
    if hook == "train":
        log(module, "small")
        if module.global_rank == 1 and step == 4:
            module.log("rare_class_accuracy", 0.5, sync_dist=True)


def key_order(module, hook, step):
    if hook == "train":
        items = list(TRUE_VALUES.items())
        module.log_dict(dict(items[::-1] if module.global_rank == 1 else items), sync_dist=True)


def one_key_for_another(module, hook, step):
    if hook == "train_end":
        log(module, "large" if (module.global_rank, step) == (2, 4) else "small")


def silent_rank(module, hook, step):
    if hook == "train" and (module.global_rank, step) != (0, 4):
        log(module, "small", "large")


def missing_before_a_collective(module, hook, step):
    if hook == "train":
        if (module.global_rank, step) != (1, 4):
            log(module, "small")
        torch.distributed.all_reduce(torch.full((), 7.0, device=module.device))  # the same shape, so it would pair


def missing_before_a_gather(module, hook, step):
    if hook == "train":
        if (module.global_rank, step) != (1, 4):
            log(module, "small")
        shares = torch.ones(3, device=module.device)
        torch.distributed.all_gather_into_tensor(shares, shares[:1].clone())  # as FSDP's forward does


def another_reduction(module, hook, step):
    if hook == "train":
        log(module, "small", reduce_fx="sum" if module.global_rank == 2 else "mean")


def epoch_key_of_one_rank(module, hook, step):
    if hook == "train" and module.global_rank == 1 and module.current_epoch == 1:
        log(module, "large", on_step=False, on_epoch=True)


def validation_key_missing_later(module, hook, step):
    if hook == "val":
        log(module, *["small", "large"][(module.global_rank, module.current_epoch) == (2, 1) :])


def more_validation_batches(module, hook, step):
    if hook == "val":
        log(module, "small", on_step=True, on_epoch=True)


def metric_objects_in_another_order(module, hook, step):
    if hook == "val":
        pairs = [("small", module.mean), ("large", module.other_mean)]
        for key, metric in pairs[::-1] if module.global_rank == 1 else pairs:
            metric.update(TRUE_VALUES[key])
            module.log(key, metric)


def missing_in_a_group(module, hook, step):
    if hook == "train":
        if not hasattr(module, "pair"):
            module.pair = torch.distributed.new_group([1, 2])
        if module.global_rank:
            log(module, *["small", "large"][(module.global_rank, step) == (2, 4) :], sync_dist_group=module.pair)


def extra_before_a_pairs_collective(module, hook, step):
    if hook == "train":
        if not hasattr(module, "pairs"):
            module.pairs = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [1, 2])]
        if (module.global_rank, step) == (1, 4):
            log(module, "small")
        for pair in module.pairs:
            torch.distributed.all_reduce(torch.ones(1), group=pair)


def only_the_last_stage_logs(module, hook, step):
    if hook == "train":
        gradient = torch.ones(1, device=module.device)
        if module.global_rank == 0:
            torch.distributed.recv(gradient, 1)
        else:
            if step == 4:
                log(module, "small")
            torch.distributed.send(gradient, 0)


def go_wrong(rank, script, accelerator, ranks, skip=()):
    unstall.apply(skip=[*WATCHERS, *skip])
    logger, seen, error = RecordingLogger(), [], None
    watcher = LambdaCallback(on_train_batch_start=lambda trainer, *_: seen.append(dict(trainer.callback_metrics)))
    short = script is more_validation_batches and rank == 2
    try:
        train(script, accelerator, ranks, logger, batches(2 if short else 3), callbacks=[watcher])
    except RanksDisagree as found:
        error = str(found), found.kind, found.suspect_ranks
    except RuntimeError:  # a peer has left
        pass
    given = [*seen, *(metrics for _, metrics in logger.writes)]
    return error, {(key.partition("_")[0], float(value)) for metrics in given for key, value in metrics.items()}


def site(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if text in line)}"


LOG = site(log, "module.log")
LOGGED_BEFORE_THE_FAULT = {
    **dict.fromkeys([silent_rank, validation_key_missing_later, missing_in_a_group], ("small", "large")),
    **dict.fromkeys([key_order, epoch_key_of_one_rank, metric_objects_in_another_order], ()),
    **dict.fromkeys([extra_before_a_pairs_collective, only_the_last_stage_logs], ()),
}


@pytest.mark.parametrize(
    ("script", "accelerator", "ranks", "suspects", "told"),
    [
        (extra_key, "cpu", 3, [1], ["rank 1: 'rare_class_accuracy'", site(extra_key, "rare"), "ranks 0, 2: nothing"]),
        (extra_key, "gpu", 2, [], ["rank 1: 'rare_class_accuracy'", "rank 0: nothing", "step 4"]),
        (key_order, "cpu", 3, [1], ["rank 1: 'large'", "ranks 0, 2: 'small'", site(key_order, "log_dict")]),
        (one_key_for_another, "gpu", 3, [2], ["rank 2: 'large'", "ranks 0-1: 'small'", LOG]),
        (silent_rank, "gpu", 3, [0], ["rank 0: nothing", "ranks 1-2: 'small'", LOG]),
        (missing_before_a_collective, "cpu", 3, [1], ["rank 1: nothing", "'small'"]),
        (missing_before_a_gather, "gpu", 3, [1], ["rank 1: nothing", "'small'"]),
        (epoch_key_of_one_rank, "cpu", 3, [1], ["rank 1: 'large'", "each epoch", LOG]),
        (validation_key_missing_later, "gpu", 3, [2], ["rank 2: 'large'", "ranks 0-1: 'small'", "evaluation"]),
        (more_validation_batches, "cpu", 3, [2], ["rank 2: 'small'", "each epoch", "each step"]),
        (metric_objects_in_another_order, "cpu", 3, [1], ["rank 1: 'large'", "ranks 0, 2: 'small'"]),
        (missing_in_a_group, "cpu", 3, [], ["rank 2: 'large'", "rank 1: 'small'"]),
        (extra_before_a_pairs_collective, "cpu", 3, [1], ["rank 1: 'small'", "ranks 0, 2: nothing", LOG]),
        (only_the_last_stage_logs, "gpu", 2, [], ["rank 1: 'small'", "rank 0: nothing", LOG]),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_keys_that_differ_are_an_error_and_no_value_is_wrong(script, accelerator, ranks, suspects, told):
    outcomes = launch(go_wrong, ranks, script, accelerator, ranks)
    assert all(outcome.value for outcome in outcomes), [outcome.output[-2000:] for outcome in outcomes]
    errors = [error for error, _ in (outcome.value for outcome in outcomes) if error]
    assert errors
    for message, kind, blamed in errors:
        assert (kind, blamed) == ("rank_divergent_logging", suspects)
        assert [text for text in told if text not in message] == [], message
    handed_over = {pair for outcome in outcomes for pair in outcome.value[1] if pair[0] != "epoch"}
    assert handed_over == {(key, TRUE_VALUES[key]) for key in LOGGED_BEFORE_THE_FAULT.get(script, ["small"])}


def test_without_the_guard_keys_in_another_order_are_averaged_together():
    error, values = results(go_wrong, 3, key_order, "cpu", 3, ["same_keys"])[0]
    assert error is None
    assert {("small", 34.0), ("large", 67.0)} <= values


def key_per_rank(module, hook, step):
    if hook == "train":
        module.log(f"memory/rank{module.global_rank}", 1.0 + module.global_rank, sync_dist=True)


def new_key_every_step_on_one_rank(module, hook, step):
    if hook == "train":
        module.log(
            f"at_{module.global_step}" if module.global_rank else "always", 1.0 + module.global_rank, sync_dist=True
        )


def rank_zero_computes_first(module, hook, step):
    if hook == "train":
        module.mean.update(float(module.global_rank))
        module.log("mean", module.mean, on_step=False, on_epoch=True)
    if hook == "train_epoch" and module.global_rank == 0:
        assert module.mean.compute() == 0.5


def reduces_by_hand_on_one_rank(module, hook, step):
    if hook == "train" and (module.global_rank, step) == (1, 3):
        module.trainer.strategy.reduce(torch.tensor(3.0, device=module.device))
    elif hook == "train":
        log(module, "small")


def logs_in_its_last_validation_batch(module, hook, step):
    if hook == "val" and step == 1 + module.global_rank:
        module.log("seen", step + 1.0, on_step=True, on_epoch=False, sync_dist=True, reduce_fx="sum")
    if hook == "train":
        log(module, "small")


def logs_in_different_hooks(module, hook, step):
    if hook == ("train_end", "train_epoch")[module.global_rank] and step in (5, None):
        log(module, "small", on_step=False, on_epoch=True)


def one_rank_logs_just_before_the_backward_pass(module, hook, step):
    if hook == ("train", "before_backward")[module.global_rank]:
        log(module, "small")


def messages_on_the_world(module, hook, step):
    """gloo's sequence number counts these, and ranks differ in them."""
    if hook == "train":
        value = torch.ones(1)
        torch.distributed.monitored_barrier()
        if module.global_rank == 0:
            torch.distributed.recv(value)
            torch.distributed.recv(value)
        else:
            torch.distributed.send(value, 0)
        module.log(f"step_{step}", 1.0, sync_dist=True)


def stock_then_guarded(rank, script, accelerator, ranks):
    guard._LONGEST_PAUSE_FOR_A_KEY = 10 * HANG_SECONDS  # so that giving up does not hide a pause for ever
    found = []
    for _ in range(2):
        logger = RecordingLogger()
        trainer = train(script, accelerator, ranks, logger, batches(2 + rank))
        found.append((logger.writes, {key: value.item() for key, value in trainer.callback_metrics.items()}))
        unstall.apply(skip=WATCHERS)
    return found


@pytest.mark.parametrize(
    ("script", "accelerator", "ranks", "warnings"),
    [
        (key_per_rank, "gpu", 2, 1),
        (new_key_every_step_on_one_rank, "cpu", 2, 1),
        (another_reduction, "cpu", 3, 1),
        (rank_zero_computes_first, "cpu", 2, 1),
        (reduces_by_hand_on_one_rank, "cpu", 2, 1),
        (logs_in_its_last_validation_batch, "cpu", 2, 0),
        (logs_in_different_hooks, "cpu", 2, 0),
        (one_rank_logs_just_before_the_backward_pass, "cpu", 2, 0),
        (messages_on_the_world, "cpu", 3, 0),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_calls_that_pair_give_stocks_values_and_at_most_one_warning(script, accelerator, ranks, warnings):
    outcomes = launch(stock_then_guarded, ranks, script, accelerator, ranks)
    output = "".join(outcome.output for outcome in outcomes)
    assert [outcome.exit_code for outcome in outcomes] == [0] * ranks, output[-4000:]
    for stock, guarded in (outcome.value for outcome in outcomes):
        assert any(stock) and guarded == stock
    assert output.count("unstall: warning: one collective") == warnings


class NeverReduces(Toy):
    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True)
        return torch.zeros((), requires_grad=True)


def fit_without_gradients(rank):
    unstall.apply(skip=WATCHERS)
    guard._LONGEST_PAUSE_FOR_A_KEY = 10 * HANG_SECONDS  # so that giving up does not hide a pause for ever
    trainer = fit(NeverReduces(), steps=2 + 2 * rank, accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
    return trainer.callback_metrics["rank"].item()


@pytest.mark.skipif(Version(pl.__version__) >= Version("2.5.2"), reason="stock broadcasts in every step")
def test_ranks_may_differ_in_backward_passes_that_reduce_nothing():
    assert results(fit_without_gradients, 2) == [pytest.approx(2 / 3)] * 2


class PredictsUnevenly(Toy):
    def predict_step(self, batch, batch_idx):
        if batch_idx:  # rank 0 has only one batch
            while self.rank_zero.exists():
                time.sleep(0.05)
            time.sleep(0.6)  # two looks at the store
        return batch_idx


def predict_unevenly(rank, folder):
    unstall.apply(skip=WATCHERS)
    model = PredictsUnevenly()
    model.rank_zero = folder / "running"
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, use_distributed_sampler=False)
    if rank == 0:
        model.rank_zero.touch()
    predictions = trainer.predict(model, batches(1 + rank))
    if rank == 0:
        model.rank_zero.unlink()
        os._exit(0)
    return predictions


def test_the_stores_host_may_end_first(tmp_path):
    _, late = launch(predict_unevenly, 2, tmp_path)
    assert late.value == [0, 1], late.output
    assert "c10d" not in late.output


def unusual_but_healthy(module, hook, step):
    rank, value = module.global_rank, (module.global_rank + 1) / 7 + module.global_step
    if hook == "train":
        if not hasattr(module, "pair"):
            module.pair = None if module.on_gpu else torch.distributed.new_group([1, 2])
        if module.global_step == 0 and rank == 2:
            time.sleep(0.6)  # long enough to be asked about
        if step % 3 == 1:
            module.log("sometimes", value, sync_dist=True, reduce_fx="max")
        if rank == 0:
            module.log("each_on_its_own_line", value, sync_dist=True, on_epoch=True, batch_size=2)
            module.log("rank_zero", value, sync_dist=True, rank_zero_only=True)
        else:
            module.log("each_on_its_own_line", value, sync_dist=True, on_epoch=True, batch_size=3)
        if rank and module.pair:
            module.log("pair", value, sync_dist=True, sync_dist_group=module.pair, reduce_fx="sum")
        module.log(f"local_{rank}", value)
        if rank == 0:
            assert "each_on_its_own_line" in module.trainer.callback_metrics
        module.trainer.strategy.barrier()
    if hook == "val":
        module.mean.update(value)
        module.log("metric", module.mean, add_dataloader_idx=False)
        if step == 0:
            module.log("first_batch", value, sync_dist=True, on_step=True)
        if step == 0 or rank == 1:
            module.log("uneven", value, sync_dist=True)
    if hook in ("val_epoch", "train_epoch"):
        module.log(hook, value, sync_dist=True)


def stock_then_patched(rank, accelerator):
    found = []
    for _ in range(2):
        logger = RecordingLogger()
        validation = batches(1 + rank)
        schedule = {"val_check_interval": 3, "num_sanity_val_steps": 2, "accumulate_grad_batches": 2}
        trainer = train(unusual_but_healthy, accelerator, 3, logger, validation, **schedule)
        final = {key: value.item() for key, value in trainer.callback_metrics.items()}
        found.append((logger.writes, final, trainer.validate(trainer.lightning_module, validation, verbose=False)))
        unstall.apply()
    assert "same_keys" in [status.name for status in unstall.status() if status.state == "applied"]
    return found


@pytest.mark.parametrize("accelerator", ["cpu", "gpu"])
def test_a_healthy_job_keeps_stocks_values(accelerator):
    for stock, patched in results(stock_then_patched, 3, accelerator):
        assert {"sometimes", "metric", "uneven", "train_epoch"} <= stock[1].keys()
        assert patched == stock


def held_up_by_a_third_rank(module, hook, step):
    if hook == "train" and step == 0 and module.current_epoch == 0:
        rank, value = module.global_rank, torch.ones(1)
        with_the_asker, with_the_slow_one = (torch.distributed.new_group(ranks) for ranks in ([0, 1], [1, 2]))
        torch.distributed.all_reduce(value, group=with_the_asker)
        if rank < 2:
            (torch.distributed.recv if rank else torch.distributed.send)(value, 1 - rank)
        time.sleep(3 * (rank == 2))
        torch.distributed.all_reduce(value, group=with_the_slow_one)
        log(module, "small")


def wait_for_a_slow_rank(rank):
    unstall.apply(skip=WATCHERS)
    return train(held_up_by_a_third_rank, "cpu", 3, False, batches(1)).callback_metrics["small"].item()


def test_a_rank_that_is_blocked_on_someone_else_is_only_late():
    assert results(wait_for_a_slow_rank, 3) == [1.0] * 3


class Manual(Scripted):
    def __init__(self, script):
        super().__init__(script)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        with self.trainer.model.no_sync():
            for _ in range(self.global_rank):
                self.manual_backward(self.layer(batch).sum())
        self.script(self, "train", batch_idx)
        self.manual_backward(self.layer(batch).sum())
        self.optimizers().step()


def optimize_by_hand(rank):
    unstall.apply(skip=WATCHERS)
    try:
        train(extra_key, "cpu", 2, False, batches(1), Manual)
    except RuntimeError as error:
        return str(error)


def test_manual_optimization_may_differ_in_backward_passes_but_not_in_keys():
    message = results(optimize_by_hand, 2)[1]
    assert "step 4:\n  rank 1: 'rare_class_accuracy'" in message and "rank 0: nothing" in message


def steady_costs(rank):
    def during_step(module, loss):
        step[0] = module.global_step
        module.log("loss", loss, sync_dist=True)
        if module.global_step % 4 == 0:
            module.log("sometimes", loss, sync_dist=True)

    def counted(*args):
        if threading.current_thread() is threading.main_thread():
            steps_that_used_the_store.add(step[0])
        return increment(*args)

    step, steps_that_used_the_store, increment = [0], set(), Store.increment
    Store.increment = counted
    unstall.apply()
    _, waiting_files = fit_counting_syncs(Toy(during_step), steps=24, warm_up_steps=12, devices=2, strategy="ddp")
    return waiting_files, steps_that_used_the_store


def test_a_steady_step_neither_syncs_nor_uses_the_store():
    for waiting_files, steps in results(steady_costs, 2):
        assert waiting_files == set()
        assert 0 in steps and steps.isdisjoint(range(12, 23))
