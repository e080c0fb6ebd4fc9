# @package exp_manager
log_step_timing: true
step_timing_kwargs: {sync_cuda: true, buffer_size: 5}
