defaults: [megatron_gpt_config, recipe/gpt3, recipe/device_timing, _self_]

name: gpt3_20b
trainer: {num_nodes: 64, max_time: '06:23:30:00'}
model:
  num_layers: 44
  hidden_size: 6144
  num_attention_heads: 48
  init_method_std: 0.008165
  tensor_model_parallel_size: 4
  sequence_parallel: true
  optim:
    lr: 1.4e-4
    sched: {min_lr: 1.4e-5}
