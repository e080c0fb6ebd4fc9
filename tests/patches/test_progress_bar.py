import pytest

import nullgpu
import unstall
from lightning_api import LambdaCallback, TQDMProgressBar
from toys import StuckDevice, Toy, fit, fit_counting_syncs, occupy


def counting_model():
    return Toy(lambda module, loss: module.log("count", float(module.global_step), prog_bar=True))


@pytest.mark.portable
@pytest.mark.parametrize("bar", [True, False])
@pytest.mark.parametrize(("skip", "files"), [(["progress_bar"], {"apply_func.py"}), ([], set())])
def test_bar_metrics_wait_only_without_the_patch(skip, files, bar):
    unstall.apply(skip=skip)
    assert fit_counting_syncs(enable_progress_bar=bar)[1] == files


def test_the_bar_shows_the_newest_finished_value():
    bar, shown, model = TQDMProgressBar(), [], counting_model()
    model.on_train_batch_end = lambda *_: shown.append(bar._train_progress_bar.postfix)  # past our property
    unstall.apply()
    fit(model, [bar, StuckDevice(2, 1000, nullgpu.finish_queued_work)], logger=False)
    assert [float(text.removeprefix("count=")) for text in shown] == [0, 1, 1, 3, 4, 5]


class BarThatRecords(TQDMProgressBar):
    def get_metrics(self, trainer, module):
        self.last = super().get_metrics(trainer, module)
        return self.last


@pytest.mark.parametrize(
    ("kind", "ask"),
    [
        (TQDMProgressBar, lambda bar, trainer: bar.get_metrics(trainer, trainer.lightning_module)["count"]),
        (TQDMProgressBar, lambda bar, trainer: float(bar.train_progress_bar.postfix.rpartition("count=")[2])),
        (BarThatRecords, lambda bar, trainer: bar.last["count"]),
    ],
)
def test_the_users_code_gets_current_values_from_the_bar(kind, ask):
    bar, answers, model = kind(), [], counting_model()
    model.on_train_batch_start = lambda *_: occupy(0.1)
    model.on_train_batch_end = lambda *_: answers.append(ask(bar, model.trainer))
    unstall.apply()
    fit(model, [bar], steps=3)
    assert answers == [0, 1, 2]


def test_a_custom_bar_finds_its_metric_at_the_first_step():
    found = []

    class Bar(TQDMProgressBar):
        def get_metrics(self, trainer, module):
            found.append(super().get_metrics(trainer, module)["count"])
            return {}

    unstall.apply()
    fit(counting_model(), [Bar(), StuckDevice(0, 0.3)], steps=1)
    assert found[0] == 0


@pytest.mark.portable
def test_a_users_own_read_is_current():
    read = []
    reader = LambdaCallback(on_train_batch_end=lambda trainer, *_: read.append(trainer.progress_bar_metrics["count"]))
    unstall.apply()
    trainer = fit(counting_model(), [reader, StuckDevice(1, 0.3)], steps=3)
    unstall.revert()
    assert repr([*read, trainer.progress_bar_metrics["count"]]) == "[0.0, 1.0, 2.0, 2.0]"
