defaults: [megatron_gpt_config, recipe/gpt3, recipe/device_timing, _self_]

name: gpt3_5b
trainer: {num_nodes: 16, max_time: '05:23:30:00'}
model:
  num_layers: 24
  hidden_size: 4096
  num_attention_heads: 32
  init_method_std: 0.01
  optim:
    lr: 1.6e-4
    sched: {min_lr: 1.6e-5}
