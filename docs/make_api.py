"""Generate api.md, beside this file, from the docstrings of the public Python API."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path

import sparkcf

PAGE_PATH = Path(__file__).with_name("api.md")

INTRODUCTION = """\
# Python API

<!-- Generated: change the docstrings in sparkcf/api.py, then run `python docs/make_api.py`. -->

A *table* is a Spark DataFrame, a path, a list of paths or `table:NAME`: see [Input](input.md). The keys of `settings`
are in [Jobs and settings](settings.md). Methods that return rows return a Spark DataFrame."""

FUNCTIONS = (sparkcf.train, sparkcf.load, sparkcf.evaluate, sparkcf.tune, sparkcf.nightly)
CLASSES = (sparkcf.Model, sparkcf.Evaluation, sparkcf.Tuning, sparkcf.UserError, sparkcf.GateFailedError)


def render_page() -> str:
    """Return the text of api.md."""
    paragraphs = [INTRODUCTION]
    paragraphs += [_render_function(f"## sparkcf.{function.__name__}", function) for function in FUNCTIONS]
    paragraphs += map(_render_class, CLASSES)
    return "\n\n".join(paragraphs) + "\n"


def _render_class(cls: type) -> str:
    paragraphs = [f"## sparkcf.{cls.__name__}", _format_docstring(cls)]
    for name, member in vars(cls).items():
        heading = f"### {cls.__name__}.{name}"
        if isinstance(member, property):
            paragraphs += [heading, _format_docstring(member)]
        elif inspect.isfunction(member) and not name.startswith("_"):
            paragraphs.append(_render_function(heading, member))
    return "\n\n".join(paragraphs)


def _render_function(heading: str, function: Callable[..., object]) -> str:
    """Return a section with the signature of `function`, less its annotations, and its docstring."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    declaration = f"{function.__name__}{inspect.Signature(parameters)} -> {signature.return_annotation}"
    return f"{heading}\n\n`{declaration}`\n\n{_format_docstring(function)}"


def _format_docstring(documented: object) -> str:
    """Return the docstring of `documented`, with its `Args:` section as a Markdown list."""
    docstring = (inspect.getdoc(documented) or "").replace("Args:\n", "")
    return re.sub(r"^    (\w+): ", r"- `\1`: ", docstring, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
