import inspect

import pytest

from medseg_networks import cli
from tests.helpers import run_cli

OUTPUT_COMMANDS = [name for name, command in cli.COMMANDS.items() if "output" in inspect.signature(command).parameters]


@pytest.mark.parametrize("option", ["--output", "--output="])
@pytest.mark.parametrize("command", OUTPUT_COMMANDS)
def test_output_without_a_value_is_rejected(command, option, tmp_path):
    required = [
        f"--{name}=x"
        for name, parameter in inspect.signature(cli.COMMANDS[command]).parameters.items()
        if parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL and name != "output"
    ]
    result = run_cli(command, *required, option, cwd=tmp_path)
    assert result.returncode == 1
    assert "--output requires a value" in result.stderr
    assert not list(tmp_path.iterdir())
