"""Errors that commands report without a traceback."""


class UserError(ValueError):
    """Invalid input or settings. Commands exit with status 2."""


class RunError(RuntimeError):
    """A failure of a run that had started. Commands exit with status 1."""


class NonFiniteError(RunError):
    """A NaN or an infinity in a loss, gradient or weight.

    Args:
        step: The 1-based step at which the value occurred.
        what: The name of the non-finite quantity, for the message.
    """

    def __init__(self, step: int, what: str = "the loss or its gradient") -> None:
        super().__init__(step, what)
        self.step = step
        self.what = what
        self.saved_step: int | None = None
        """The step of the run's latest checkpoint. The loop sets it after its final save."""

    def __str__(self) -> str:
        message = f"{self.what} is not finite at step {self.step}"
        if self.saved_step:
            message += f"; the weights of step {self.saved_step} are kept"
        return f"{message}. Try a lower learning rate."


class StoppedBySignal(RunError):  # noqa: N818
    """SIGTERM or SIGINT stopped the run at a step boundary, after a checkpoint was saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(step, signal_number)
        self.step = step
        self.signal_number = signal_number

    def __str__(self) -> str:
        return (
            f"Stopped by signal {self.signal_number} after saving step {self.step}. "
            "Run the same command to resume."
        )
