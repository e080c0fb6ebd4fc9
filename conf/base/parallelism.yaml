global_batch_size: 8
micro_batch_size: 4
rampup_batch_size: null

# Tensor
tensor_model_parallel_size: 1
sequence_parallel: false
ub_tp_comm_overlap: false
ub_tp_comm_overlap_cfg: null

# Pipeline
pipeline_model_parallel_size: 1
virtual_pipeline_model_parallel_size: null
batch_p2p_comm: true
overlap_p2p_comm: false
sync_batch_comm: false  # NeMo 1.21 reads batch_p2p_sync instead

# Data
gradient_as_bucket_view: true
grad_allreduce_chunk_size_mb: 125
grad_div_ar_fusion: true

# Recomputation
activations_checkpoint_granularity: null
activations_checkpoint_method: null
activations_checkpoint_num_layers: null
activations_checkpoint_layers_per_pipeline: null
num_micro_batches_with_partial_activation_checkpoints: null
