class UnstallError(RuntimeError):
    """A problem that the user can fix. The message names the cause and says what to do."""
