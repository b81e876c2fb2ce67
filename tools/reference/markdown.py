"""Markdown fragments, and the parsing of docstrings into them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import griffe


@dataclass
class ParsedDocstring:
    """A Google-style docstring.

    Attributes:
        text: The paragraphs outside the sections.
        parameters: The description of each parameter.
        attributes: The description of each attribute.
        sections: The text of "Returns", "Yields" and "Raises".
    """

    text: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    sections: dict[str, str] = field(default_factory=dict)


def _join_lines(text: str) -> str:
    return " ".join(text.split())


def parse_docstring(docstring: str | None) -> ParsedDocstring:
    """Parse a docstring in which several names may share an entry, as in `keys, prob: ...`."""
    parsed = ParsedDocstring()
    # Griffe reads what follows a space as a type.
    source = re.sub(r"(?m)^ +\*{0,2}\w+(, \*{0,2}\w+)+:", lambda match: match[0].replace(", ", ","), docstring or "")
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    paragraphs = []
    for section in griffe.parse_google(griffe.Docstring(source), **options):
        kind = section.kind.value
        if kind == "text":
            paragraphs.append(section.value)
        elif kind in ("parameters", "attributes"):
            descriptions = getattr(parsed, kind)
            for entry in section.value:
                descriptions |= {name.lstrip("*"): _join_lines(entry.description) for name in entry.name.split(",")}
        elif kind in ("returns", "yields", "raises"):
            parsed.sections[kind.capitalize()] = " ".join(
                ": ".join(_join_lines(str(part)) for part in (entry.annotation, entry.description) if part)
                for entry in section.value
            )
    parsed.text = escape_html("\n\n".join(paragraphs))
    return parsed


def escape_html(text: str) -> str:
    """Keep a placeholder such as <name> visible. Code spans and indented code are left as they are."""
    return re.sub(r"(?m)`[^`]*`|^    .*|<", lambda match: "&lt;" if match[0] == "<" else match[0], text)


def format_code(value: object) -> str:
    """Return a code span for a table cell, or "" for None. Renderers disagree on escaped pipes in code spans."""
    return "" if value is None else " or ".join(f"`{part}`" for part in _split_union(str(value)))


def _split_union(text: str) -> list[str]:
    """Split at top-level pipes, and spell nested ones as "or"."""
    parts = [""]
    depth = 0
    for character in text:
        depth += (character in "[(") - (character in "])")
        if character == "|" and not depth:
            parts.append("")
        else:
            parts[-1] += "or" if character == "|" else character
    return [part.strip() for part in parts]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or "" if it has no rows."""
    lines = ["| " + " | ".join(escape_html(cell).replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines]) if lines else ""


def join_blocks(blocks: Iterable[str]) -> str:
    """Separate the non-empty blocks by blank lines."""
    return "\n\n".join(filter(None, blocks))
