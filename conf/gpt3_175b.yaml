defaults: [megatron_gpt_config, recipe/gpt3, recipe/device_timing, _self_]

name: gpt3_175b
trainer: {num_nodes: 128, max_time: '25:23:00:00', limit_val_batches: 20, limit_test_batches: 20}
exp_manager:
  checkpoint_callback_params: {save_top_k: 5}
model:
  num_layers: 96
  hidden_size: 12288
  num_attention_heads: 96
  init_method_std: 0.006
  micro_batch_size: 1
  tensor_model_parallel_size: 4
  sequence_parallel: true
  pipeline_model_parallel_size: 8
  virtual_pipeline_model_parallel_size: 12
  optim:
    lr: 0.9e-4
    bucket_cap_mb: 100
    sched: {min_lr: 0.9e-5}
