"""Errors caused by input. The `tank` command prints their message and exits with status 2."""


class TankError(Exception):
    """The base of every error that a user can fix. Its message names the cause and what to do."""


class SourceError(TankError):
    """A checkpoint, parameter file, preset, tokenizer or adapter is missing, damaged or unsupported."""


class OptionError(TankError, ValueError):
    """An option has a bad value, or does not suit the model or the target."""


class BundleError(TankError):
    """A bundle is missing, incomplete, damaged or from a later release."""


class CompileError(TankError):
    """A program could not be exported or compiled."""


class DeviceError(TankError):
    """The device that a bundle needs is absent, unsuitable or too small."""


class StageLostError(DeviceError):
    """A stage on another machine has ended, and its share of the cache with it."""

    def __init__(self, message: str, is_back: bool = False) -> None:
        super().__init__(message)
        #: Whether another has taken its place.
        self.is_back = is_back


class RequestError(TankError, ValueError):
    """A prompt, a sampling setting or an array given to a model is not valid."""


class NumericError(TankError):
    """The model produced values that are not finite."""


def not_finite(position: int, what: str = "logits") -> NumericError:
    return NumericError(
        f"The model's {what} at position {position} are not finite. "
        "If the bundle is in f16, build it with --dtype bf16. `tank verify BUNDLE` names the layer at fault."
    )
