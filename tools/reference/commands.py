"""docs/reference/commands.md, from the signatures and docstrings of the commands."""

import inspect
from collections.abc import Callable

from medseg_networks.cli import COMMANDS
from medseg_networks.cli.arguments import FLAG_VALUES
from tools.reference.markdown import format_code, format_table, join_blocks, parse_docstring

INTRODUCTION = """\
# Commands

`medseg COMMAND --help` prints the same descriptions, and `medseg --version` the version. `python -m medseg_networks` is
the same program.

| exit status | meaning |
|---|---|
| 0 | success |
| 1 | an input, an option or the weights were rejected, or a case failed; the cause is on stderr |
| 2 | an unknown command or option, or a missing argument |
| 130 | interrupted |
| 141 | the output pipe was closed |"""


def _format_name(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.KEYWORD_ONLY:
        return "--" + parameter.name.replace("_", "-")
    return parameter.name.upper() + ("..." if parameter.kind is parameter.VAR_POSITIONAL else "")


def _format_default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return "" if parameter.kind is parameter.VAR_POSITIONAL else "required"
    if parameter.default in FLAG_VALUES:
        return "flag, " + ("on" if parameter.default == "True" else "off")
    return format_code(parameter.default or None)


def _format_usage(name: str, parameters: list[inspect.Parameter]) -> str:
    words = ["medseg", name]
    for parameter in parameters:
        if parameter.kind is not parameter.KEYWORD_ONLY:
            words.append(
                _format_name(parameter) if parameter.default is parameter.empty else f"[{_format_name(parameter)}]"
            )
        elif parameter.default is parameter.empty:
            words += [_format_name(parameter), parameter.name.upper()]
    if any(parameter.default is not parameter.empty for parameter in parameters):
        words.append("[OPTIONS]")
    return f"```sh\n{' '.join(words)}\n```"


def _render_command(name: str, command: Callable[..., None]) -> str:
    docstring = parse_docstring(inspect.getdoc(command))
    parameters = list(inspect.signature(command).parameters.values())
    if undescribed := [parameter.name for parameter in parameters if not docstring.parameters.get(parameter.name)]:
        raise ValueError(f"the docstring of `medseg {name}` has no Args entry for {', '.join(undescribed)}")
    rows = [
        (format_code(_format_name(parameter)), _format_default(parameter), docstring.parameters[parameter.name])
        for parameter in parameters
    ]
    table = format_table(("argument", "default", "description"), rows)
    return join_blocks([f"## medseg {name}", _format_usage(name, parameters), docstring.text, table])


def render_commands() -> str:
    """Return the page. Raises a ValueError if an argument has no description."""
    return join_blocks([INTRODUCTION, *(_render_command(name, command) for name, command in COMMANDS.items())])
