class _MicroBatches:
    def __init__(self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
        self.global_batch_size = self.current_global_batch_size = global_batch_size
        self.micro_batch_size = micro_batch_size
        self._samples_in_parallel = micro_batch_size * data_parallel_size

    @property
    def num_micro_batches(self) -> int:
        return self.current_global_batch_size // self._samples_in_parallel

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        if consistency_check and self.current_global_batch_size % self._samples_in_parallel:
            raise ValueError(
                f"global batch size {self.current_global_batch_size} is not a multiple of "
                f"micro batch size x data parallel size = {self._samples_in_parallel}"
            )


class ConstantNumMicroBatches(_MicroBatches):
    def __init__(self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
        super().__init__(global_batch_size, micro_batch_size, data_parallel_size)
        self.update(0, consistency_check=True)


class RampupBatchsizeNumMicroBatches(_MicroBatches):
    """Grows from `start` to the full batch size in equal increments, spread evenly over `samples`."""

    def __init__(self, start: int, increment: int, samples: int, *sizes: int) -> None:
        super().__init__(*sizes)
        self._start, self._increment, self._samples = start, increment, samples
        self.update(0, consistency_check=False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        increments = (self.global_batch_size - self._start) // self._increment
        reached = min(increments, int(consumed_samples * increments // self._samples))
        self.current_global_batch_size = self._start + reached * self._increment
        super().update(consumed_samples, consistency_check)
