"""Renders trainfeed's pages. Each extends base.html.j2, which has the styles and blocks scripts and network access."""

import functools

import jinja2

from trainfeed.runtime import console
from trainfeed.runtime.redaction import redact_text


def _figure(value: float) -> str:
    """Format a number with three significant digits, or with all the digits of its integer part."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _redacted(value: object) -> object:
    """Remove secrets from a value that a page prints. A macro's HTML is made of values that are already redacted."""
    return value if hasattr(value, "__html__") else redact_text(str(value))


@functools.cache  # it keeps the compiled templates, which cost more than a page does
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainfeed", ""),
        autoescape=True,
        finalize=_redacted,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        undefined=jinja2.ChainableUndefined,
    )
    environment.filters.update(
        seconds=console.seconds, plain=console.plain, percent="{:.0%}".format, commas="{:,}".format, figure=_figure
    )
    return environment


def render(template: str, /, **values: object) -> str:
    """Render a template of the package, such as "report/report.html.j2". Every value is redacted and escaped."""
    return _environment().get_template(template).render(**values)
