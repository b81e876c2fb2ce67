"""The `medseg` command: a thin layer over the bundles' own workflows."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps

import fire

from medseg_networks import __version__
from medseg_networks.cli.arguments import check_option_values
from medseg_networks.cli.bundles import export, list_bundles, print_info
from medseg_networks.cli.cache import manage_cache
from medseg_networks.cli.datasets import check, new
from medseg_networks.cli.demo import demo, generate_phantoms
from medseg_networks.cli.evaluation import evaluate
from medseg_networks.cli.experiments import compare, reproduce
from medseg_networks.cli.hosts import deploy, label
from medseg_networks.cli.prediction import predict, report
from medseg_networks.cli.training import train
from medseg_networks.errors import MedsegError, find_cause
from medseg_networks.utils.resources import configure_allocator, configure_thread_count
from medseg_networks.utils.user_directories import configure_cache_home

COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_bundles,
    "info": print_info,
    "predict": predict,
    "report": report,
    "check": check,
    "new": new,
    "train": train,
    "evaluate": evaluate,
    "compare": compare,
    "reproduce": reproduce,
    "export": export,
    "label": label,
    "deploy": deploy,
    "cache": manage_cache,
    "demo": demo,
    "phantoms": generate_phantoms,
}


def _parse_command(arguments: Sequence[str]) -> list[Callable[[], None]]:
    """Return the calls that `arguments` describe. Fire would run a command before rejecting unknown options."""
    calls: list[Callable[[], None]] = []

    def defer_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def record_call(*args: str, **kwargs: str) -> None:
            calls.append(partial(check_option_values, command, kwargs))
            calls.append(partial(command, *args, **kwargs))

        return record_call

    fire.parser.DefaultParseValue = str  # Fire would parse a directory named 1.10 as the number 1.1.
    fire.Fire({name: defer_command(command) for name, command in COMMANDS.items()}, list(arguments), name="medseg")
    return calls


def run_command(arguments: Sequence[str], setup: Callable[[], None] = lambda: None) -> int:
    """Run one `medseg` command, and print a user error as one line on stderr.

    Args:
        arguments: The command line without the program name.
        setup: Called first. Its errors are reported as the command's are.

    Returns:
        The exit status: 0 for success, 1 for a user error, 2 for a usage error, 130 for an interrupt.
    """
    if list(arguments) == ["--version"]:
        print(f"medseg {__version__}")
        return 0
    try:
        setup()
        for call in _parse_command(arguments):
            call()
    except fire.core.FireExit as usage:
        return usage.code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        raise
    except Exception as error:
        cause = find_cause(error, MedsegError) or find_cause(error, OSError)
        if cause is None:
            raise
        print(f"medseg: {cause}", file=sys.stderr)
        return 1
    return 0


def _configure_process() -> None:
    """Apply the process-wide settings that a command may change and a library call may not."""
    # MONAI's start-up messages and Ignite's copy of every error add nothing on a command line.
    logging.getLogger("monai.bundle.workflows").addFilter(lambda record: record.levelno >= logging.ERROR)
    logging.getLogger("ignite").setLevel(logging.CRITICAL)
    # Importing torch and MONAI allocates millions of long-lived objects, and collecting them takes a third of a short
    # run. Triton, which training imports, reports its objects as leaks unless they are collected at exit.
    gc.set_threshold(100_000)
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    configure_allocator()
    configure_thread_count()
    configure_cache_home()


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    try:
        status = run_command(sys.argv[1:], _configure_process)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit.
        status = 141
    sys.exit(status)
