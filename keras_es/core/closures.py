"""Finds what a user's function reads besides its arguments, and tells when that has changed.

A trace freezes those values, and an environment holds what its factory read. A callback that
changes one, such as a penalty's multiplier, expects it to act.
"""

import collections
import contextlib
import dataclasses
import dis
import functools
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

# The `id` of an object, and the name or key of one of its values. None stands for its whole form.
Place: TypeAlias = tuple[int, Hashable]

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# Python, Keras or Gymnasium calls these methods, so the user's own code need not name them.
_ENTRY_POINTS = frozenset(
    {"__init__", "__call__", "__getitem__", "call", "update_state", "result", "reset", "step"}
)
_MOST_COMPARED_BYTES = 2**26  # of one array; a larger one is compared at evenly spaced entries


class Global(NamedTuple):
    """A name in one of the user's modules, or in a class there."""

    module: str
    owner: str  # the class's qualified name, or "" for the module itself
    name: str


class Snapshot:
    """The values that some functions can reach at one moment.

    It follows closures, default arguments, containers, the attributes that the code names, and the
    globals and methods of the user's own code. It does not enter a library's modules or classes.

    Attributes:
        names: Of the attributes that the code reads.
        variables: The Keras variables among the values.
        globals: Those of the values that a module or a class holds.
    """

    def __init__(self, roots: Sequence[object], names: Iterable[str] = ()) -> None:
        self.names = {*names, *_ENTRY_POINTS}
        known = 0
        while known < len(self.names):  # code that is met late may name parts of earlier objects
            known = len(self.names)
            self._walk(roots)

    def changed_places(self, earlier: "Snapshot") -> set[Place]:
        """Those that both have, with different values."""
        shared = self._marks.keys() & earlier._marks.keys()
        return {place for place in shared if self._marks[place] != earlier._marks[place]}

    def note_variables(self) -> None:
        """Count the variables' present values too. Otherwise only their identities count."""
        for variable in self.variables:
            self._marks[id(variable), None] = _mark(variable.numpy())

    def _walk(self, roots: Sequence[object]) -> None:
        self.variables: list[keras.Variable] = []
        self.globals: dict[Global, object] = {}
        self._marks: dict[Place, object] = {(0, None): tuple(map(_mark, roots))}
        self._visited: dict[int, object] = {}  # kept alive, so that no `id` is used again
        waiting = list(roots)
        while waiting:
            thing = waiting.pop()
            if type(thing) not in _SCALARS and id(thing) not in self._visited:
                self._visited[id(thing)] = thing
                waiting.extend(self._visit(thing))

    def _visit(self, thing: Any) -> Iterable[object]:
        """Note the object's values, and return those that are to be visited in turn."""
        if isinstance(thing, keras.Variable):
            self.variables.append(thing)
            return []
        if isinstance(thing, types.FunctionType):
            return self._visit_function(thing)
        if isinstance(thing, types.MethodType):
            return [thing.__self__, thing.__func__]
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, property):
            return [thing.fget]
        if isinstance(thing, staticmethod | classmethod):
            return [thing.__func__]
        if isinstance(thing, types.ModuleType):
            return self._visit_globals(vars(thing), self.names)
        if isinstance(thing, type):
            return self._visit_class(thing)
        if isinstance(thing, dict):
            return [type(thing), *self._note(thing, thing)]
        if isinstance(thing, _SEQUENCES):
            self._marks[id(thing), None] = tuple(map(_mark, thing))
            return [type(thing), *thing]
        return self._visit_instance(thing)

    def _visit_function(self, function: types.FunctionType) -> list[object]:
        read = _names_in(function.__code__)
        self.names |= read.attributes
        cells = {}
        for position, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it has no value yet
                cells[position] = cell.cell_contents
        return [
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
            *self._note(function, cells),
            *self._visit_globals(function.__globals__, read.globals),
        ]

    def _visit_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> list[object]:
        module = str(namespace.get("__name__"))
        if _is_library(module):
            return []
        values = _pick(namespace, names)
        for name, value in values.items():
            self._marks[id(namespace), name] = _mark(value)
            self.globals[Global(module, "", name)] = value
        return list(values.values())

    def _visit_class(self, kind: type) -> list[object]:
        if _is_library(str(kind.__module__)):
            return []
        values = _pick(vars(kind), self.names)
        for name, value in values.items():
            self.globals[Global(kind.__module__, kind.__qualname__, name)] = value
        return [*kind.__bases__, *self._note(kind, values)]

    def _visit_instance(self, thing: Any) -> list[object]:
        kind = type(thing)
        attributes = _attributes_of(thing)
        is_layer = isinstance(thing, keras.Layer)
        # A library's methods are not read, so any attribute of a loss or the like may count.
        may_wrap = (callable(thing) or dataclasses.is_dataclass(kind)) and not is_layer
        is_of_library = any(_is_library(str(base.__module__)) for base in kind.__mro__[:-1])
        if not (may_wrap and is_of_library):
            attributes = _pick(attributes, self.names)
        variables = thing.variables if is_layer else []
        return [kind, *variables, *self._note(thing, attributes)]

    def _note(self, owner: object, values: dict[Any, object]) -> list[object]:
        self._marks[id(owner), None] = frozenset(values)
        for key, value in values.items():
            self._marks[id(owner), (key,)] = _mark(value)
        return list(values.values())


class Watch:
    """Tells whether anything but some functions themselves has changed what they read.

    Attributes:
        latest: The snapshot of the last check.
    """

    def __init__(self, roots: Callable[[], Sequence[object]], reads_variables: bool) -> None:
        """With `reads_variables`, assigning a Keras variable is a change too."""
        self._roots = roots
        self._reads_variables = reads_variables
        self._own_places: set[Place] = set()
        self.latest = Snapshot([])
        self._has_looked = False

    def has_changed(self) -> bool:
        """Since the last check. The first check finds no change."""
        had_looked = self._has_looked
        return bool(self._look() - self._own_places) and had_looked

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Use it straight after a check, around a call of the functions.

        What they change themselves, such as a count of calls or a cache, is ignored from then on.
        """
        try:
            yield
        finally:
            self._own_places |= self._look()

    def _look(self) -> set[Place]:
        earlier = self.latest
        self.latest = Snapshot(self._roots(), earlier.names)
        self._has_looked = True
        if self._reads_variables:
            self.latest.note_variables()
        return self.latest.changed_places(earlier)


def _mark(value: Any) -> object:
    """Something that stays equal while the value does: its content, or else its identity."""
    if type(value) in _SCALARS or isinstance(value, np.generic):
        return (type(value), value)
    if isinstance(value, np.ndarray):
        stride = 1 + value.nbytes // _MOST_COMPARED_BYTES
        compared = value if stride == 1 else value.flat[::stride]
        return (value.shape, value.dtype, zlib.crc32(compared.tobytes()))
    if isinstance(value, types.MethodType):  # each access makes another
        return (id(value.__self__), id(value.__func__))
    return id(value)


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> _Names:
    """What the code and the functions within it read. Any text may be a name for `getattr`."""
    global_names = set()
    attributes = {constant for constant in code.co_consts if isinstance(constant, str)}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names_in(constant)
            global_names |= inner.globals
            attributes |= inner.attributes
    return _Names(frozenset(global_names), frozenset(attributes))


def _attributes_of(thing: object) -> dict[str, object]:
    """Those in its `__dict__` and its `__slots__`. No property is evaluated."""
    attributes = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(thing, "__dict__"))
    for kind in type(thing).__mro__:
        if "__slots__" in vars(kind) and not _is_library(str(kind.__module__)):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(thing, name):
                    attributes[name] = getattr(thing, name)
    return attributes


def _pick(namespace: Any, names: Iterable[str]) -> dict[str, object]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _is_library(module: str) -> bool:
    """Whether the module of this name is Python's own, installed, or part of this package."""
    package = module.partition(".")[0]
    if package in ("keras", "keras_es") or package in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(module), "__file__", None)
    return package != "__main__" and isinstance(path, str) and _is_installed(path)


@functools.cache
def _is_installed(path: str) -> bool:
    if path.startswith(sysconfig.get_path("stdlib")):
        return True
    return "site-packages" in path or "dist-packages" in path
