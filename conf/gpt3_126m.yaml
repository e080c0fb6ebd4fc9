defaults: [megatron_gpt_config, recipe/gpt3, recipe/device_timing, _self_]

name: gpt3_126m
trainer: {num_nodes: 8, max_steps: 600000, max_time: '00:23:30:00'}
model:
  num_layers: 12
  hidden_size: 768
  num_attention_heads: 12
  init_method_std: 0.023
  global_batch_size: 256
  optim:
    lr: 6.0e-4
    sched: {warmup_steps: 636, constant_steps: 100000, min_lr: 6.0e-5}
