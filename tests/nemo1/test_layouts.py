"""Other layouts and optimizers, stock against patched."""

import importlib.util

import pytest

import nullgpu
from gpt_jobs import SHORT, assert_same_numbers, train, waiting_files
from toys import StuckDevice

TP2 = "model.tensor_model_parallel_size=2"
PP2 = [TP2, "model.pipeline_model_parallel_size=2"]


def has_distributed_adam():
    try:
        return importlib.util.find_spec("apex.contrib.optimizers.distributed_fused_adam") is not None
    except ImportError:
        return False


def compare(folder, overrides, ranks=4, callbacks=()):
    stock, _ = train(folder / "stock", [*SHORT, *overrides], ranks=ranks, UNSTALL="off")
    patched, reached = train(folder / "patched", [*SHORT, *overrides], ranks=ranks, callbacks=callbacks)
    assert_same_numbers(stock, patched)
    losses = patched[0].series("reduced_train_loss")
    assert losses[-1] < losses[0] - 0.5
    return stock, patched, reached


def stuck_device():
    return [StuckDevice(4, 100, nullgpu.finish_queued_work)]


def test_tensor_and_data_parallel(tmp_path):
    _, patched, reached = compare(tmp_path, [TP2], callbacks=stuck_device())
    assert [rank.syncs_per_step() for rank in patched] == [0] * 4
    assert reached == [[[0, 1]]] * 4


def test_pipeline_parallel_waits_only_where_megatron_guards_a_race(tmp_path):
    stock, patched, _ = compare(tmp_path, PP2)
    assert [waiting_files(rank) for rank in patched] == [{"p2p_communication.py"}] * 4
    # The pipeline_loss patch: only the first stage uploads a zero.
    assert ["megatron_gpt_model.py" in waiting_files(rank) for rank in stock] == [True, True, False, False]

    unguarded, _ = train(tmp_path / "unguarded", [*SHORT, *PP2, "+model.batch_p2p_sync=false"])
    assert [rank.syncs_per_step() for rank in unguarded] == [0] * 4
    assert_same_numbers(stock, unguarded)


def test_fp16_waits_only_to_decide_whether_to_skip_a_step(tmp_path):
    one_gpu = ["model.tensor_model_parallel_size=1", "model.sequence_parallel=false", "model.megatron_amp_O2=false"]
    fp16 = ["trainer.precision=16", "model.native_amp_init_scale=1048576", "trainer.max_steps=24"]
    _, patched, _ = compare(tmp_path, [*one_gpu, *fp16, "trainer.val_check_interval=24"], ranks=1)
    assert len(set(patched[0].series("loss_scale"))) > 1  # some steps overflowed
    assert "nlp_overrides.py" in waiting_files(patched[0])
    assert waiting_files(patched[0]) <= {"nlp_overrides.py", "reducer.py", "module.py"}


@pytest.mark.skipif(not has_distributed_adam(), reason="needs apex's own Python on PYTHONPATH")
@pytest.mark.parametrize("layout", [[], [TP2]], ids=["tp4", "tp2_dp2"])
def test_the_bug_reports_optimizer(tmp_path, layout):
    optimizer = ["model.optim.name=distributed_fused_adam", "+model.optim.contiguous_grad_buffer=true"]
    optimizer += ["+model.optim.overlap_grad_sync=false", "+model.optim.overlap_param_sync=false"]
    optimizer += ["+model.optim.bucket_cap_mb=1", "trainer.log_every_n_steps=2"]
    stock, patched, reached = compare(tmp_path, [*optimizer, *layout], callbacks=stuck_device())
    quiet_step = [min(sum(step.values()) for step in rank.syncs) for rank in stock]
    assert quiet_step == [21, 19, 19, 19]
    assert [rank.syncs_per_step() for rank in patched] == [0] * 4
    assert reached == [[[0, 1]]] * 4
