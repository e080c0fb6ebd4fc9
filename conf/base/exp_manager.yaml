name: megatron_gpt
exp_dir: null
explicit_log_dir: null

resume_if_exists: true
resume_ignore_no_checkpoint: true
resume_from_checkpoint: ${model.resume_from_checkpoint}

create_wandb_logger: false
wandb_logger_kwargs: {project: null, name: null}

create_checkpoint_callback: true
checkpoint_callback_params:
  # A resumed job reads its place in the data from the file name.
  filename: 'megatron_gpt--{val_loss:.2f}-{step}-{consumed_samples}'
  monitor: val_loss
  mode: min
  save_top_k: 10
  model_parallel_size: ${multiply:${model.tensor_model_parallel_size}, ${model.pipeline_model_parallel_size}}
  always_save_nemo: false
  save_nemo_on_train_end: false
