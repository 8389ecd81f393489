"""The errors that tilewave raises. Each is also the built-in that a caller would expect."""


class TilewaveError(Exception):
    """The base of every error that tilewave raises on purpose."""


class InvalidValueError(TilewaveError, ValueError):
    """An argument has the wrong shape, device or value."""


class PromptTooLongError(InvalidValueError):
    """A prompt does not fit in the context."""

    def __init__(self, tokens: int, context: int, is_estimate: bool = False) -> None:
        super().__init__(tokens, context, is_estimate)
        self.tokens, self.context = tokens, context
        self._count = f"about {tokens}" if is_estimate else str(tokens)

    def __str__(self) -> str:
        return f"the prompt has {self._count} tokens, and the maximum context length is {self.context}"


class InvalidTypeError(TilewaveError, TypeError):
    """An argument has the wrong Python type or element type."""


class UnsupportedError(TilewaveError, ValueError, NotImplementedError):
    """The request makes sense, but tilewave or the chosen back end cannot serve it."""


class ModelError(TilewaveError, ValueError):
    """A model cannot be found or read."""


class NoSuchModelError(ModelError):
    """A name is neither a path nor, as far as can be told, a model on Hugging Face."""


class OutOfMemoryError(TilewaveError, MemoryError):
    """A model or its cache does not fit on the device."""


class NumericalError(TilewaveError, ArithmeticError):
    """A model's logits are not finite."""


class IgnoredWarning(UserWarning):
    """Something that was given has no effect, such as a tensor of a checkpoint."""


class FallbackWarning(UserWarning):
    """A slower path serves, such as the `torch` back end on a GPU."""


NO_BACKWARD = "tilewave is for inference: its ops have no backward pass"
