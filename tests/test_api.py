"""tests/api.txt is a promise: a line may be added, or gain an optional argument, but never go.

python -m tests.test_api > tests/api.txt
"""

import inspect
import re

import keras_es
from tests.helpers import ROOT

KERAS_READS = {"built", "output_names", "get_config", "from_config"}


def signature(function):
    given = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in given.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(kind):
    """Those that this package defines, and not Keras."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("keras_es")]
    hooks = {name for base in set(kind.__mro__) - set(ours) for name in vars(base)}
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    for name in sorted(names - hooks - KERAS_READS):
        member = getattr(kind, name)
        if isinstance(member, property) or name not in inspect.signature(kind).parameters:
            yield name + (signature(member) if callable(member) else "")


def surface(module=keras_es):
    for name in module.__all__:
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(thing):
            yield from surface(thing)
            continue
        yield path + signature(thing)
        if inspect.isclass(thing):
            yield from (f"{path}.{member}" for member in members(thing))


def test_every_public_name_and_signature_is_as_promised():
    assert list(surface()) == (ROOT / "tests/api.txt").read_text().splitlines()


def test_the_reference_lists_every_public_name():
    """A member that a class inherits stands under its base."""
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^#{3,4} (?:\w+\.)?(\w+)$", page, re.MULTILINE))
    listed |= set(re.findall(r"class\s+attribute\s+`(\w+)`", page))
    assert not {line.partition("(")[0].rpartition(".")[2] for line in surface()} - listed


if __name__ == "__main__":
    print(*surface(), sep="\n")
