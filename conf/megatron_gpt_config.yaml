# The default. It has the keys and values of NeMo 1.21's example config, so the same overrides work.
defaults:
  - base/trainer@trainer
  - base/exp_manager@exp_manager
  - base/network@model
  - base/parallelism@model
  - base/numerics@model
  - base/data@model
  - base/optimizer@model
  - base/unstall@unstall
  - _self_
  # NeMo ships this group. Add its conf folder with --config-dir to choose from it.
  - optional tp_overlap@model.ub_tp_comm_overlap_cfg: null

name: megatron_gpt
restore_from_path: null

model:
  seed: 1234
  resume_from_checkpoint: null
  gc_interval: 0
  apex_transformer_log_level: 30
  nsys_profile: {enabled: false, ranks: [0], start_step: 10, end_step: 10, gen_shape: false}
