"""docs/reference/api.md, from the source of the names that `__init__.pyi` exports. Nothing is imported."""

import ast
from collections.abc import Iterator
from pathlib import Path

import griffe

from tools.reference.markdown import (
    ParsedDocstring,
    escape_html,
    format_code,
    format_table,
    join_blocks,
    parse_docstring,
)

PACKAGE = "medseg_networks"
ROOT = Path(__file__).parents[2]
INTRODUCTION = """\
# Python API

Every name below is imported from `medseg_networks`, and a config refers to it as `medseg_networks.<name>`. Modules
below the top level are internal. [Using it from Python](../how-to/python.md) has examples."""
# The heading for each subpackage, in the order of the page.
SECTIONS = {
    "api": "Segmenting",
    "errors": "Errors",
    "nets": "Networks",
    "losses": "Losses",
    "models": "Weights",
    "datasets": "Data sets",
    "transforms": "Transforms",
    "inference": "Inference components",
    "results": "Results",
    "training": "Training components",
    "evaluation": "Evaluation",
}
OTHER_SECTION = "Config helpers"


def _iter_exports() -> Iterator[tuple[str, str]]:
    """Yield the module and the name of each export."""
    for node in ast.parse((ROOT / PACKAGE / "__init__.pyi").read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            yield from ((str(node.module), alias.name) for alias in node.names)


def _collect_descriptions(item: griffe.Class | griffe.Function) -> dict[str, str]:
    """A class inherits the descriptions of its bases' parameters, and a dataclass describes them as attributes."""
    descriptions: dict[str, str] = {}
    for owner in [*reversed(item.mro()), item] if item.is_class else [item]:
        docstring = parse_docstring(owner.docstring and owner.docstring.value)
        descriptions |= docstring.attributes | docstring.parameters
    return descriptions


def _format_parameter(parameter: griffe.Parameter, description: str) -> tuple[str, ...]:
    prefix = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(parameter.kind, "")
    default = None if prefix else parameter.default
    return format_code(prefix + parameter.name), format_code(parameter.annotation), format_code(default), description


def _render_parameters(item: griffe.Class | griffe.Function) -> str:
    descriptions = _collect_descriptions(item)
    rows = [
        _format_parameter(parameter, descriptions.get(parameter.name, ""))
        for parameter in item.parameters
        if parameter.name not in ("self", "cls")
    ]
    return format_table(("parameter", "type", "default", "description"), rows)


def _render_sections(item: griffe.Class | griffe.Function, docstring: ParsedDocstring) -> Iterator[str]:
    parameter_names = {parameter.name for parameter in item.parameters}
    attributes = [(f"`{name}`", text) for name, text in docstring.attributes.items() if name not in parameter_names]
    yield format_table(("attribute", "description"), attributes)
    for title, text in docstring.sections.items():
        annotation = f" {format_code(item.returns)}" if title == "Returns" and item.is_function else ""
        yield f"**{title}**{annotation}: {escape_html(text)}"


def _render_item(item: griffe.Class | griffe.Function, heading: str) -> str:
    # A class that only combines bases has the docstring of the first.
    source = item.docstring or (item.is_class and item.resolved_bases and item.resolved_bases[0].docstring)
    if not source:
        raise ValueError(f"{item.path} is public and has no docstring")
    docstring = parse_docstring(source.value)
    return join_blocks([heading, docstring.text, _render_parameters(item), *_render_sections(item, docstring)])


def _iter_public_methods(item: griffe.Class | griffe.Function) -> Iterator[griffe.Function]:
    """Yield the methods that a class itself defines and whose arguments it documents."""
    for name, member in item.members.items() if item.is_class else ():
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and member.is_function and member.docstring and "Args:" in member.docstring.value:
            yield member


def render_api() -> str:
    """Return the page. Raises a ValueError if a public name has no docstring."""
    package = griffe.load(PACKAGE, search_paths=[ROOT], allow_inspection=False)
    blocks: dict[str, list[str]] = {title: [] for title in (*SECTIONS.values(), OTHER_SECTION)}
    for module, name in _iter_exports():
        item = package[f"{module}.{name}"]
        section = blocks[SECTIONS.get(module.split(".")[0], OTHER_SECTION)]
        section.append(_render_item(item, f"### {name}"))
        section += [_render_item(method, f"#### `{name}.{method.name}`") for method in _iter_public_methods(item)]
    return join_blocks(
        [INTRODUCTION, *(join_blocks([f"## {title}", *items]) for title, items in blocks.items() if items)]
    )
