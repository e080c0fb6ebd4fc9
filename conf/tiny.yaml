# The bug report's step at a size that emulated GPUs can run, on text that comes with Python.
defaults: [megatron_gpt_config, recipe/device_timing, _self_]

name: tiny

unstall:
  sample_corpus: &corpus nemo_experiments/sample_corpus/pydoc_topics

trainer:
  devices: 4
  precision: bf16
  max_steps: 16
  max_time: '00:23:30:00'
  log_every_n_steps: 1
  val_check_interval: 8
  limit_val_batches: 2
  limit_test_batches: 1

exp_manager:
  name: ${name}
  resume_if_exists: false  # each run starts afresh, in a folder of its own
  seconds_to_sleep: 0
  checkpoint_callback_params: {save_top_k: 1}

model:
  tensor_model_parallel_size: 4
  sequence_parallel: true
  megatron_amp_O2: true
  global_batch_size: 8
  num_layers: 2
  hidden_size: 64
  ffn_hidden_size: 256
  num_attention_heads: 4
  encoder_seq_length: 64
  make_vocab_size_divisible_by: 8
  tokenizer: {library: byte-level, type: null}
  data:
    data_prefix: [*corpus]
    splits_string: 80,10,10
    num_workers: 0
  optim:
    lr: 5.0e-3
    sched: {warmup_steps: 2, constant_steps: 0, min_lr: 1.0e-3}
