"""Other layouts and optimizers, stock against patched."""

import importlib.util
import math

import pytest

import nullgpu
from comparisons import assert_same_numbers, waiting_files
from gpt_jobs import SHORT, checkpoints, train
from toys import StuckDevice

TP2 = "model.tensor_model_parallel_size=2"
NO_TP = ["model.tensor_model_parallel_size=1", "model.sequence_parallel=false"]
PP2 = [TP2, "model.pipeline_model_parallel_size=2"]


def has_distributed_adam():
    return "standins" not in importlib.util.find_spec("apex").origin


def compare(folder, overrides, ranks=4, callbacks=()):
    stock, _ = train(folder / "stock", [*SHORT, *overrides], ranks=ranks, UNSTALL="off")
    patched, reached = train(folder / "patched", [*SHORT, *overrides], ranks=ranks, callbacks=callbacks)
    assert_same_numbers(stock, patched)
    losses = patched[0].series("reduced_train_loss")
    assert losses[-1] < losses[0] - 0.5
    return stock, patched, reached


def stuck_device():
    return [StuckDevice(4, 100, nullgpu.finish_queued_work)]


MCORE = ["model.mcore_gpt=true", "model.gradient_accumulation_fusion=true"]
ZERO_SYNC_LAYOUTS = {
    "tp2_dp2": (4, [TP2]),
    "tp2_o1": (2, [TP2, "model.megatron_amp_O2=false"]),
    "dp2_o1": (2, [*NO_TP, "model.megatron_amp_O2=false"]),
    "pp2_dp2": (4, [*NO_TP, "model.pipeline_model_parallel_size=2", "+model.batch_p2p_sync=false"]),
    "mcore_one_head_a_rank": (2, [TP2, "model.mcore_gpt=true", "model.num_attention_heads=2"]),
    "mcore_tp2_dp2": (4, [TP2, *MCORE]),
    "mcore_tp2_pp2": (4, [*PP2, *MCORE, "+model.batch_p2p_sync=false"]),
}


@pytest.mark.parametrize("layout", ZERO_SYNC_LAYOUTS)
def test_no_syncs_and_the_same_numbers(tmp_path, layout):
    ranks, overrides = ZERO_SYNC_LAYOUTS[layout]
    _, patched, reached = compare(tmp_path, overrides, ranks, stuck_device())
    assert [waiting_files(rank) for rank in patched] == [set()] * ranks
    assert reached == [[[0, 1]]] * ranks
    assert checkpoints(tmp_path / "patched", "*-last*") == checkpoints(tmp_path / "stock", "*-last*") != []


def test_batch_size_ramp_up(tmp_path):
    _, patched, _ = compare(tmp_path, [TP2, "model.rampup_batch_size=[4,4,24]", "trainer.limit_val_batches=4"], ranks=2)
    assert set(patched[0].series("global_batch_size")) == {4, 8}
    assert [waiting_files(rank) for rank in patched] == [set()] * 2


def test_o2_data_parallelism_keeps_the_wait_for_its_gradients(tmp_path):
    _, patched, _ = compare(tmp_path, NO_TP, ranks=2)
    assert [waiting_files(rank) for rank in patched] == [{"optimizer_with_main_params.py"}] * 2


def test_pipeline_parallel_waits_only_where_megatron_guards_a_race(tmp_path):
    stock, patched, _ = compare(tmp_path, PP2)
    assert [waiting_files(rank) for rank in patched] == [{"p2p_communication.py"}] * 4
    # The pipeline_loss patch: only the first stage uploads a zero.
    assert ["megatron_gpt_model.py" in waiting_files(rank) for rank in stock] == [True, True, False, False]

    unguarded, _ = train(tmp_path / "unguarded", [*SHORT, *PP2, "+model.batch_p2p_sync=false"])
    assert [rank.syncs_per_step() for rank in unguarded] == [0] * 4
    assert_same_numbers(stock, unguarded)


def test_fp16_waits_only_to_decide_whether_to_skip_a_step(tmp_path):
    one_gpu = [*NO_TP, "model.megatron_amp_O2=false"]
    fp16 = ["trainer.precision=16", "model.native_amp_init_scale=1048576", "trainer.max_steps=24"]
    _, patched, _ = compare(tmp_path, [*one_gpu, *fp16, "trainer.val_check_interval=24"], ranks=1)
    assert {math.isfinite(norm) for norm in patched[0].series("grad_norm")} == {False, True}  # some steps overflowed
    assert waiting_files(patched[0]) == {"nlp_overrides.py"}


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
