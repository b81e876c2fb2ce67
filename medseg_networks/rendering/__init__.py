"""Offline HTML pages, and the images in them."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

GENERATOR_TAG = '<meta name="generator" content="medseg-networks">'


def render_page(page: str, **values: Any) -> str:
    """Render one of this package's templates.

    Args:
        page: the template's file name.
        values: its variables. Text is escaped.

    Returns:
        The page's HTML.
    """
    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(page).render(mark=GENERATOR_TAG, **values)
