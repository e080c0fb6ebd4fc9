# @package _global_
# What the GPT-3 sizes share. The figures are those of NVIDIA's NeMo-Megatron-Launcher.
trainer:
  devices: 8
  precision: bf16
  max_epochs: null
  max_steps: 75000
  val_check_interval: 2000
  limit_test_batches: 50

exp_manager:
  exp_dir: nemo_experiments/${name}
  wandb_logger_kwargs: {project: nemo_gpt3, name: '${name}'}

model:
  mcore_gpt: true
  megatron_amp_O2: true
  global_batch_size: 2048
  encoder_seq_length: 2048
  ffn_hidden_size: ${multiply:4, ${.hidden_size}}
  apply_query_key_layer_scaling: true
  gradient_accumulation_fusion: true
  fp8_hybrid: true
  fp8_wgrad: true
  fp8_amax_compute_algo: max
  fp8_amax_history_len: 1024
  nsys_profile: {trace: [nvtx, cuda]}
  data: {splits_string: '99990,8,2'}
  optim:
    name: distributed_fused_adam
    betas: [0.9, 0.95]
    weight_decay: 0.1
    bucket_cap_mb: 200
    contiguous_grad_buffer: true
    overlap_grad_sync: true
    overlap_param_sync: true
    sched: {warmup_steps: 115, constant_steps: 12500}
