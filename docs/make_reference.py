"""Writes reference.md from the package's docstrings and signatures. Run it with `make docs`."""

import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import keras

import keras_es

PAGE = Path(__file__).with_name("reference.md")

_INTRODUCTION = """\
<!-- `make docs` writes this page from the docstrings. Edit those, not this file. -->

# Reference

This page lists every public name of the package. These names and their arguments stay supported,
and anything else in the package is private, whatever its name. Python's `help` shows the same
text, and the [glossary](estimators.md#glossary) defines the terms. In the examples, `network` and
`policy` are Keras models of yours, `model` is a compiled `ESModel`, and `x` and `y` are your data.

A subclass of a Keras class also has all the methods of that class. So an `ESModel` has `compile`,
`fit`, `evaluate`, `predict`, `train_on_batch`, `summary` and the methods for
[saving](saving.md), and they work as in Keras except where this page says more.\
"""

_WIDTH = 100
_KERAS_READS = {"built", "output_names", "get_config", "from_config"}
_KERAS_BASES = {
    "keras.Model": keras.Model,
    "keras.callbacks.Callback": keras.callbacks.Callback,
    "keras.optimizers.Optimizer": keras.optimizers.Optimizer,
    "keras.optimizers.schedules.LearningRateSchedule": (
        keras.optimizers.schedules.LearningRateSchedule
    ),
}
_PROPERTIES = (property, functools.cached_property)
_LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
# A docstring's parts: fenced code, a section such as `Args:`, and an indented formula.
_PARTS = re.compile(
    r"(?P<code>^```.*?^```$)"
    r"|^(?P<title>Args|Attributes|Raises|Returns|Yields):\n(?P<body>(?:\n* {4}[^\n]*)+)"
    r"|(?<=\n\n)(?P<formula> {4}[^\n]*(?:\n+ {4}[^\n]*)*)",
    re.DOTALL | re.MULTILINE,
)


def markdown(docstring: str) -> str:
    """A docstring in Google's style as Markdown."""

    def convert(part: re.Match[str]) -> str:
        if part["code"]:
            return part["code"]
        if part["formula"]:
            return f"```text\n{textwrap.dedent(part['formula'])}\n```"
        title, body = part["title"], textwrap.dedent(part["body"])
        if title not in _LISTS:
            return _wrapped(f"**{title}:** {body}")
        entries = [entry.partition(":") for entry in re.split(r"\n(?=\S)", body)]
        items = [_wrapped(f"- `{name}`: {text}", indent="  ") for name, _, text in entries]
        return "\n".join([f"**{_LISTS[title]}:**\n", *items])

    return _PARTS.sub(convert, inspect.cleandoc(docstring))


def _wrapped(text: str, indent: str = "") -> str:
    # A line that began with a formula's minus or plus would start a list, so those stay attached.
    attached = re.sub(r" (?=[-+*>] )", "\0", " ".join(text.split()))
    lines = textwrap.wrap(
        attached, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def _signature(name: str, function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    call = name + str(inspect.Signature(bare)).replace("'", '"')
    return f"```python\n{_wrapped(call, indent='    ')}\n```"


def _modules(module: ModuleType) -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """The module and its public submodules, each with its public classes and functions."""
    public = {name: getattr(module, name) for name in module.__all__}
    yield module, {name: thing for name, thing in public.items() if not inspect.ismodule(thing)}
    for submodule in filter(inspect.ismodule, public.values()):
        yield from _modules(submodule)


def _members(kind: type, public_bases: list[type]) -> dict[str, Any]:
    """The methods and properties that the package gives the class.

    One that Keras or a public base has too is listed only if it has a docstring of its own.
    """
    ours = [base for base in kind.__mro__ if base.__module__.startswith(keras_es.__name__)]
    others = [base for base in kind.__mro__ if base not in ours] + public_bases
    inherited = _KERAS_READS.union(*map(dir, others))
    own = [base for base in ours if not any(issubclass(other, base) for other in public_bases)]
    names = [name for base in own for name in vars(base) if not name.startswith("_")]
    members = {name: getattr(kind, name) for name in names}
    return {
        name: member
        for name, member in members.items()
        if (inspect.isroutine(member) or isinstance(member, _PROPERTIES))
        and (name not in inherited or member.__doc__)
    }


def _entry(module: ModuleType, name: str, public: list[Any]) -> Iterator[str]:
    thing = getattr(module, name)
    yield f"### {name}"
    yield _signature(f"{module.__name__}.{name}", thing)
    yield markdown(thing.__doc__ or "")
    if not inspect.isclass(thing):
        return
    bases = [base for base in thing.__mro__[1:] if base in public]
    parents = [_link(base.__name__) for base in bases]
    parents += [f"`{path}`" for path, base in _KERAS_BASES.items() if issubclass(thing, base)]
    if parents:
        yield f"`{name}` is a subclass of {parents[0]}."
    for attribute, member in _members(thing, bases).items():
        yield f"#### {name}.{attribute}"
        if isinstance(member, _PROPERTIES):
            yield (
                "*Property, which can be set.*" if getattr(member, "fset", None) else "*Property.*"
            )
        else:
            yield _signature(attribute, member)
        yield markdown(member.__doc__ or "")


def _link(title: str) -> str:
    return f"[`{title}`](#{title.lower().replace('.', '')})"


def text() -> str:
    modules = list(_modules(keras_es))
    public = [thing for _, things in modules for thing in things.values()]
    rows, seen = [], set[str]()
    for module, things in modules:  # an anchor leads to the first heading of its name
        links = (f"`{name}`" if name in seen else _link(name) for name in things)
        rows.append(f"| {_link(module.__name__)} | {', '.join(links)} |")
        seen |= things.keys()
    parts = [_INTRODUCTION, "\n".join(["| module | names |", "| --- | --- |", *rows])]
    for module, things in modules:
        parts += [f"## {module.__name__}", markdown(module.__doc__ or "")]
        parts += [part for name in things for part in _entry(module, name, public)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
