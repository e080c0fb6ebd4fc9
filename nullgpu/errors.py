class NullGpuError(RuntimeError):
    """The emulator cannot do what was asked."""


class UnsupportedOperator(NullGpuError):
    """The emulator cannot compute this operator's values."""

    def __init__(self, operator: object, reason: object) -> None:
        first_line = str(reason).strip().partition("\n")[0][:300]
        super().__init__(f"nullgpu cannot run {operator}: {first_line}")
