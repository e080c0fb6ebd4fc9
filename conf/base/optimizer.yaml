do_layer_norm_weight_decay: false

optim:
  name: fused_adam
  lr: 2.0e-4
  betas: [0.9, 0.98]
  weight_decay: 0.01
  sched: {name: CosineAnnealing, warmup_steps: 500, constant_steps: 50000, min_lr: 2.0e-5}
