"""The manual: its generated pages are current, its links resolve, and the tutorial's commands work."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from medseg_networks import __version__
from medseg_networks.cli import COMMANDS
from tests.helpers import run_cli
from tools.reference import commands, options
from tools.reference.__main__ import DIRECTORY, RENDERERS, render_page

ROOT = Path(__file__).parents[1]
# `make docs` checks the links within docs/.
PAGES_OUTSIDE_THE_SITE = [*ROOT.glob("*.md"), *ROOT.glob("bundles/*/docs/README.md")]


@pytest.mark.parametrize("name", RENDERERS)
def test_a_generated_page_is_current(name):
    assert (DIRECTORY / f"{name}.md").read_text("utf-8") == render_page(name), "run `make configs`"


def test_an_option_without_a_description_is_an_error(monkeypatch):
    sections = options.read_descriptions()
    del sections["Inference"]["overlap"]
    monkeypatch.setattr(options, "read_descriptions", lambda: sections)
    with pytest.raises(ValueError, match=r"lacks descriptions of \['overlap'\]"):
        options.render_options()


def test_a_commands_argument_without_a_description_is_an_error(monkeypatch):
    monkeypatch.setitem(COMMANDS, "undescribed", lambda *, speed="": None)
    with pytest.raises(ValueError, match="no Args entry for speed"):
        commands.render_commands()


def test_the_navigation_lists_every_page():
    listed = re.findall(r"- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(ROOT / "docs" / name for name in listed) == sorted((ROOT / "docs").rglob("*.md"))


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES_OUTSIDE_THE_SITE, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_the_citation_and_the_changelog_have_the_current_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == __version__
    assert list_anchors(ROOT / "CHANGELOG.md")[1] == __version__.replace(".", "")


def test_each_message_in_the_troubleshooting_page_is_in_the_source():
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "medseg_networks").rglob("*.py")]
    strings = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    assert len(messages) > 30
    assert [message for message in messages if any(part.strip() not in strings for part in message.split("…"))] == []


def normalize_line(line):
    """Numbers and column widths differ between machines."""
    return " ".join(re.sub(r"-?\d[\d.:]*", "0", line).split())


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text("utf-8")
    (overlay,) = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    (tmp_path / "quick.yaml").write_text(overlay)
    steps = re.findall(r"```console\n\$ medseg ([^\n]*)\n(.*?)```", text, re.DOTALL)
    assert [command.split()[0] for command, _ in steps] == ["phantoms", "check", "new", "train", "predict", "evaluate"]
    for command, shown_output in steps:
        result = run_cli(*shlex.split(command))
        assert result.returncode == 0, result.stderr
        printed_lines = {normalize_line(line) for line in (result.stdout + result.stderr).splitlines()}
        assert {normalize_line(line) for line in shown_output.splitlines() if line != "…"} <= printed_lines
    assert all((tmp_path / name).is_file() for name in ("hearts/models/model.pt", "masks/report.html"))
    assert json.loads((tmp_path / "scores/metrics.json").read_bytes())["summary"]["mean"]["dice"]["mean"] > 0.85
    (program,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(program, variables := {})
    assert variables["result"].mask.max() == 3
