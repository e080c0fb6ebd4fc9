"""What the user's code asks of a logger gets stock's answer, although Lightning's own writes are a batch late."""

import copy
import pickle
import threading
from pathlib import Path

import pytest
import torch

import unstall
from lightning_api import Callback, CSVLogger, DeviceStatsMonitor, LambdaCallback, LearningRateMonitor, Trainer, pl
from probe import RecordingLogger
from ranks import results
from toys import Toy, batches, fit, fit_counting_syncs
from unstall.late_writes.user_code import takes_part_in_job


def same_as_stock(job):
    stock = job()
    unstall.apply()
    assert job() == stock
    return stock


def write_to_a_copy(logger):
    twin = copy.copy(logger)
    twin.writes = list(twin.writes)
    twin.log_metrics({"twin's": 1.0})
    return twin.writes, list(logger.writes)


def start_afresh(logger):
    logger.writes = []


USES = {
    "attribute": lambda logger: list(logger.writes),
    "vars": lambda logger: copy.deepcopy(vars(logger)),
    "assignment": start_afresh,
    "direct write": lambda logger: logger.log_metrics({"own": 1.0}, 7),
    "shallow copy": write_to_a_copy,
    "deep copy": lambda logger: vars(copy.deepcopy(logger)),
    "pickle": pickle.dumps,
    "type": lambda logger: type(logger).__mro__,
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_logger_finds_it_up_to_date(use):
    def job():
        seen, loggers = [], [RecordingLogger(), RecordingLogger()]
        user = LambdaCallback(on_train_batch_start=lambda *_: seen.append(USES[use](loggers[1])))
        fit(callbacks=[LearningRateMonitor("step"), user], logger=loggers, steps=3)
        return seen, [logger.writes for logger in loggers]

    same_as_stock(job)
    assert not {"__getattribute__", "__setattr__", "__delattr__"} & set(vars(RecordingLogger))


@pytest.mark.parametrize("kept", [False, True])
def test_the_file_is_whole_after_save_even_through_a_method_kept_from_before(tmp_path, kept):
    def job():
        logger, files = CSVLogger(tmp_path), []
        path, kept_save = Path(logger.log_dir, "metrics.csv"), logger.save

        def read(trainer, *_):
            kept_save() if kept else logger.save()
            files.append(path.read_text() if trainer.global_step else "")

        fit(callbacks=[LambdaCallback(on_train_batch_start=read)], logger=logger, steps=3)
        return files

    assert len(same_as_stock(job)[-1].splitlines()) == 3


def test_state_that_a_logger_shares_is_up_to_date_at_the_end_of_each_batch_and_epoch():
    def job():
        logger, counts = RecordingLogger(), []
        writes = logger.writes
        hooks = ["train_batch_end", "validation_start", "validation_batch_end", "validation_epoch_end"]
        hooks += ["train_epoch_end", "train_epoch_start"]
        reader = LambdaCallback(**{f"on_{hook}": lambda *_: counts.append(len(writes)) for hook in hooks})
        model = Toy(lambda module, loss: module.log("loss", loss, on_epoch=True))
        fit(model, [reader], logger=logger, steps=3, max_epochs=2, validate=True, val_check_interval=2)
        return counts

    assert same_as_stock(job)[-1] > 10


class Asking(RecordingLogger):
    """Calls a function that we cannot see into."""

    def __init__(self, ask):
        super().__init__()
        self.ask = ask

    def log_metrics(self, metrics, step=None):
        super().log_metrics(metrics | {"answer": self.ask(metrics, step)}, step)


def test_a_late_write_sees_its_own_epoch_step_and_stage():
    def job():
        model = Toy()
        logger = Asking(lambda *_: (model.current_epoch, model.global_step, model.trainer.training))
        fit(model, [LearningRateMonitor("step")], logger=logger, steps=3, max_epochs=2, validate=True)
        return logger.writes

    same_as_stock(job)


class Stopping(RecordingLogger):
    def log_metrics(self, metrics, step=None):
        self.decide(step)

    def decide(self, step):
        self.writes.append(float(self.trainer.callback_metrics["loss"]))
        self.trainer.should_stop = step == 2


class Raising(RecordingLogger):
    def save(self):
        if len(self.writes) == 3:
            raise FloatingPointError


def test_a_logger_that_takes_part_in_the_job_is_written_at_once():
    def job():
        stopping, stopped, failed = Stopping(), Toy(), Toy()
        meet = LambdaCallback(on_fit_start=lambda trainer, _: setattr(stopping, "trainer", trainer))
        fit(stopped, [meet], logger=stopping)
        with pytest.raises(FloatingPointError):
            fit(failed, logger=Raising())
        return stopping.writes, stopped.global_step, failed.global_step

    assert same_as_stock(job)[1:] == (3, 3)
    assert not any(map(takes_part_in_job, [RecordingLogger(), Asking(print), CSVLogger(".")]))


class Summing(RecordingLogger):
    def log_metrics(self, metrics, step=None):
        total = torch.tensor([1.0 + step], device="cuda")
        torch.distributed.all_reduce(total)
        self.writes.append(total.item())


def sum_while_rank_zero_looks(rank):
    def during_step(module, loss):
        module.log("loss", loss)
        if rank == 0:
            assert module.logger.experiment is None

    unstall.apply(skip=["watchdog"])
    return fit(Toy(during_step), logger=Summing(), steps=3, devices=2, strategy="ddp").logger.writes


def test_a_loggers_collectives_pair_up_when_only_one_rank_uses_it():
    assert results(sum_while_rank_zero_looks, 2) == [[2, 4, 6]] * 2


@pytest.mark.parametrize(("failing_key", "ends_the_run"), [("own", False), ("loss", True)])
def test_the_users_try_catches_only_its_own_writes_error(failing_key, ends_the_run):
    def job():
        caught, after = [], RecordingLogger()
        logger = Asking(lambda metrics, step: 1 / (step != 1 or failing_key not in metrics))

        def write(trainer, module, batch, step):
            try:
                logger.log_metrics({"own": 1.0}, step)
            except ZeroDivisionError:
                caught.append(step)

        try:
            fit(callbacks=[LambdaCallback(on_train_batch_start=write)], logger=[logger, after], steps=4)
        except ZeroDivisionError:
            return True, caught, after.writes
        return False, caught, after.writes

    assert same_as_stock(job)[:2] == (ends_the_run, [] if ends_the_run else [1])


def test_a_loggers_error_comes_before_one_that_stock_would_not_have_reached():
    unstall.apply()
    model = Toy(lambda module, loss: module.log("loss", loss + [0, 0][module.global_step]))
    with pytest.raises(ZeroDivisionError):
        fit(model, logger=Asking(lambda metrics, step: 1 / (step - 1)))


def test_trainers_that_share_a_logger_write_in_stocks_order():
    def validate(trainer, *_):
        quiet = {"enable_progress_bar": False, "accelerator": "gpu", "devices": 1}
        Trainer(logger=trainer.loggers, **quiet).validate(Toy(), batches(2), verbose=False)

    same_as_stock(lambda: fit(callbacks=[LambdaCallback(on_train_batch_start=validate)], steps=2).logger.writes)


def test_a_write_from_a_gradient_hook_keeps_its_place():
    def during_step(module, loss):
        module.log("loss", loss)
        loss.register_hook(lambda _: module.logger.log_metrics({"own": 1.0}))

    same_as_stock(lambda: fit(Toy(during_step), steps=3).logger.writes)


def test_another_thread_makes_none_of_lightnings_writes_and_finds_the_logger_behind_only_once():
    counts = []

    def look(trainer, *_):
        thread = threading.Thread(target=lambda: counts.append(len(trainer.logger.writes)))
        thread.start()
        thread.join()

    unstall.apply()
    logger = Asking(lambda *_: threading.get_ident())
    fit(callbacks=[LambdaCallback(on_train_batch_start=look)], logger=logger, steps=3)
    assert [write["answer"] for _, write in logger.writes] == [threading.get_ident()] * 3
    assert counts == [0, 0, 2]


class Versioned(RecordingLogger):
    @property
    def version(self):
        return len(self.name)


def test_lightnings_callbacks_leave_the_loggers_behind_and_make_no_sync(tmp_path):
    logger, written = Versioned(), []
    writes = logger.writes

    class Look(Callback):
        def on_before_optimizer_step(self, *args):
            written.append(sum("loss" in write for _, write in writes))

    unstall.apply()
    callbacks = [LearningRateMonitor("step"), DeviceStatsMonitor(), Look()]
    files = fit_counting_syncs(callbacks=callbacks, logger=[logger, CSVLogger(tmp_path)], steps=4)[1]
    assert files <= {"lr_monitor.py"}  # later releases upload the rate
    assert written == [0, 0, 1, 2]


class TensorParallel(Toy):
    def configure_model(self):
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        self.layer = parallelize_module(torch.nn.Linear(4, 2), self.device_mesh["tensor_parallel"], ColwiseParallel())

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0), prog_bar=True)


def log_a_dtensor(rank, patched):
    if patched:
        unstall.apply()
    strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trainer = fit(TensorParallel(), steps=3, devices=2, strategy=strategy)
    return type(trainer.logged_metrics["norm"]).__name__, trainer.logger.writes, trainer.progress_bar_metrics


@pytest.mark.skipif(not hasattr(pl.strategies, "ModelParallelStrategy"), reason="it came with Lightning 2.3")
def test_a_dtensor_is_logged_as_in_stock():
    stock = results(log_a_dtensor, 2, False)
    assert stock[0][0] == "DTensor"
    assert results(log_a_dtensor, 2, True) == stock
