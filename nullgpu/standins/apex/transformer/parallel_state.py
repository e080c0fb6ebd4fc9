def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    """Only apex's own pipeline schedules read this setting, and NeMo 1.21 runs megatron-core's."""
