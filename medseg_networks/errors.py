"""The exceptions that report a problem with the user's input, and helpers that raise or find them."""

from collections.abc import Iterator
from contextlib import contextmanager


class MedsegError(ValueError):
    """An input, option or bundle was rejected. The message is one line with the file, the cause and the fix."""


class WeightsError(MedsegError):
    """The network's weights were rejected, so no scan can be segmented."""


class DomainError(MedsegError):
    """A scan is unlike the training data, for example because it shows other anatomy."""


def find_cause(error: BaseException | None, kind: type[Exception]) -> BaseException | None:
    """Search a chain of exceptions. MONAI wraps whatever a transform or a constructor raises.

    Args:
        error: The outermost exception.
        kind: The exception class to search for.

    Returns:
        The first exception of that class along `__cause__`, or None.
    """
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error


@contextmanager
def unwrap_user_errors() -> Iterator[None]:
    """Re-raise a `MedsegError` that MONAI has wrapped in a `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if cause := find_cause(error, MedsegError):
            raise cause from None
        raise


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line, for quoting in a `MedsegError`."""
    return " ".join(str(error).split())


def check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    """Raise a `MedsegError` that names the parameter `name` unless `value` is in `allowed`."""
    if value not in allowed:
        raise MedsegError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def check_flags(**flags: object) -> None:
    """Raise a `MedsegError` for a value that is not a bool: a command line's `false` is a truthy string."""
    for name, value in flags.items():
        check_choice(name, value, (True, False))
