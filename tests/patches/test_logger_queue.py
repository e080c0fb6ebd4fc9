import pickle

import pytest

import nullgpu
import unstall
from lightning_api import Callback, CSVLogger, EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from probe import RecordingLogger
from toys import Toy, fit, fit_counting_syncs, occupy
from unstall.fixes.lightning import logger_queue


def stock_and_patched(job):
    stock = job()
    unstall.apply()
    return stock, job()


@pytest.mark.portable
@pytest.mark.parametrize(("skip", "files"), [(["logger_queue"], {"apply_func.py"}), ([], set())])
def test_a_logging_step_waits_only_without_the_patch(skip, files):
    unstall.apply(skip=skip)
    assert fit_counting_syncs()[1] == files


def log_with_own_step(module, loss):
    module.log_dict({"loss": loss, "step": module.global_step * 10.0})


@pytest.mark.portable
@pytest.mark.parametrize("model", [Toy, lambda: Toy(log_with_own_step)])
@pytest.mark.parametrize("settings", [{}, {"log_every_n_steps": 2, "accumulate_grad_batches": 2}])
def test_every_logger_gets_stocks_writes_in_stocks_order(model, settings):
    def job():
        loggers = [RecordingLogger(), RecordingLogger()]
        schedule = {"max_epochs": 2, "validate": True, "val_check_interval": 4}
        fit(model(), [LearningRateMonitor("step")], logger=loggers, **schedule, **settings)
        return [logger.writes for logger in loggers]

    stock, patched = stock_and_patched(job)
    assert {"loss", "lr-SGD", "val_loss_step", "val_loss_epoch"} <= {name for _, write in stock[0] for name in write}
    assert patched == stock


@pytest.mark.portable
def test_a_real_logger_writes_the_same_file_and_is_left_as_it_was(tmp_path):
    def job():
        logger = fit(logger=CSVLogger(tmp_path), callbacks=[LearningRateMonitor("step")]).logger
        assert not {"log_metrics", "finalize"} & set(vars(pickle.loads(pickle.dumps(logger))))
        return (tmp_path / logger.log_dir / "metrics.csv").read_text()

    stock, patched = stock_and_patched(job)
    assert patched == stock


class WritesSoFar(Callback):
    def __init__(self):
        self.counts = []

    def note(self, trainer, *args):
        self.counts.append(len(trainer.logger.writes))

    on_save_checkpoint = on_validation_end = on_train_end = note


@pytest.mark.portable
def test_loggers_are_up_to_date_at_a_checkpoint_after_validation_and_at_the_end(tmp_path):
    def job():
        watcher, saver = WritesSoFar(), ModelCheckpoint(tmp_path, every_n_train_steps=2)
        fit(callbacks=[watcher, saver], enable_checkpointing=True, validate=True, val_check_interval=4)
        return watcher.counts

    stock, patched = stock_and_patched(job)
    assert len(stock) == 5
    assert patched == stock


@pytest.mark.portable
def test_checkpoint_names_and_early_stopping_are_stocks(tmp_path_factory):
    def job():
        folder = tmp_path_factory.mktemp("checkpoints")
        saver = ModelCheckpoint(folder, "{step}-{loss:.7f}", every_n_train_steps=2, save_top_k=-1)
        stopper = EarlyStopping("loss", min_delta=10, patience=2, check_on_train_epoch_end=True)
        trainer = fit(callbacks=[saver, stopper], enable_checkpointing=True, max_epochs=9)
        return trainer.global_step, sorted(path.name for path in folder.iterdir())

    stock, patched = stock_and_patched(job)
    assert stock[0] == 18
    assert patched == stock


def test_finalizing_a_logger_early_loses_nothing():
    """Slurm's requeue handler does this, wherever the signal lands."""
    at_finalize = []

    class Finalized(RecordingLogger):
        def finalize(self, status):
            at_finalize.append(len(self.writes))

    unstall.apply()
    requeue = LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.logger.finalize("finished"))
    fit(callbacks=[requeue], logger=Finalized(), steps=3)
    assert at_finalize == [0, 1, 2, 3]


@pytest.mark.parametrize(("stuck_seconds", "steps_written"), [(0, [0, 1, 2]), (1000, [0, 1])])
def test_an_exception_flushes_what_the_device_finishes_in_time(monkeypatch, capsys, stuck_seconds, steps_written):
    def during_step(module, loss):
        module.log("loss", loss)
        if module.global_step == 2:
            occupy(stuck_seconds)
        if module.global_step == 3:
            raise KeyError("the user's bug")

    monkeypatch.setattr(logger_queue, "FLUSH_SECONDS_ON_EXCEPTION", 0.2)
    unstall.apply()
    logger, release = RecordingLogger(), LambdaCallback(on_exception=lambda *_: nullgpu.finish_queued_work())
    with pytest.raises(KeyError, match="the user's bug"):
        fit(Toy(during_step), [release], logger=logger)
    assert [step for step, _ in logger.writes] == steps_written
    assert ("logger writes are lost" in capsys.readouterr().err) == bool(stuck_seconds)
