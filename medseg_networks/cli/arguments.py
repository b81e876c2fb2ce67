"""Converting command-line arguments, which all arrive as strings."""

from collections.abc import Callable, Mapping
from inspect import signature

from medseg_networks.errors import MedsegError, check_choice

FLAG_VALUES = ("True", "False")


def check_option_values(command: Callable[..., None], options: Mapping[str, str]) -> None:
    """Reject an option that was given without its value, for which Fire passes "True" as it does for a flag."""
    parameters = signature(command).parameters
    for name, value in options.items():
        is_flag = name in parameters and parameters[name].default in FLAG_VALUES
        if (value in FLAG_VALUES and not is_flag) or (name == "output" and not value):
            raise MedsegError(f"--{name.replace('_', '-')} requires a value, but none was given")


def parse_flag(name: str, value: str) -> bool:
    """Convert the "True" or "False" that Fire passes for the flag `--name`."""
    check_choice(f"--{name}", value, FLAG_VALUES)
    return value == "True"


def parse_number(name: str, text: str) -> float | None:
    """Convert the value of `--name` to a non-negative number, or to None if it is empty."""
    if text and not text.replace(".", "", 1).isdecimal():
        raise MedsegError(f"--{name} must be a number such as 1.5, got {text}")
    return float(text) if text else None


def parse_integer(name: str, text: str) -> int | None:
    """Convert the value of `--name` to a non-negative integer, or to None if it is empty."""
    if text and not text.isdecimal():
        raise MedsegError(f"--{name} must be a whole number, got {text}")
    return int(text) if text else None


def parse_names(labels: str) -> list[str]:
    """Split a comma-separated list of names, without a leading "background"."""
    names = [name.strip() for name in labels.split(",")] if labels else []
    return names[1:] if names and names[0].casefold() == "background" else names
