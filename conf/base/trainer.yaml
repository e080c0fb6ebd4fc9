accelerator: gpu
num_nodes: 1
devices: 1
precision: 16
benchmark: false

max_steps: 100000
max_epochs: -1
gradient_clip_val: 1.0
log_every_n_steps: 10
val_check_interval: 100
limit_val_batches: 50
limit_test_batches: 500

# exp_manager and the model take these over from Lightning.
logger: false
enable_checkpointing: false
enable_model_summary: false
use_distributed_sampler: false
accumulate_grad_batches: 1
