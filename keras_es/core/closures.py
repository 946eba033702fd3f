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

# Where a value is kept: the `id` of the object that holds it, and its name or key in that object.
# The key None stands for the object as a whole, such as a list's items or the set of a dict's keys.
Location: TypeAlias = tuple[int, Hashable]

_ROOTS: Location = (0, None)  # the list of the functions that a snapshot starts from
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# Python, Keras or Gymnasium calls these methods, so the user's own code need not name them.
_ENTRY_POINTS = frozenset(
    {"__init__", "__call__", "__getitem__", "call", "update_state", "result", "reset", "step"}
)
# An array of more bytes than this is compared at evenly spaced entries only.
_MOST_COMPARED_BYTES = 2**26


class Global(NamedTuple):
    """A name in one of the user's modules, or in a class there."""

    module: str  # the module's name
    owner: str  # the class's qualified name, or "" for the module itself
    name: str  # the name of the global variable or the class attribute


class Snapshot:
    """The values that some functions can reach at one moment.

    A snapshot follows closures, default arguments, containers, the attributes that the code names,
    and the globals and methods of the user's own code. It does not enter a library's modules or
    classes.

    Attributes:
        names: The names of the attributes that the code reads.
        variables: The Keras variables that the code can reach.
        globals: The values that the code reads from a module or a class.
    """

    def __init__(self, roots: Sequence[object], names: Iterable[str] = ()) -> None:
        """Start from the functions `roots`. `names` are attributes that they are known to read."""
        self.names = {*names, *_ENTRY_POINTS}
        # Code that is met late may name attributes of objects that were met earlier. So walk again
        # until no new name turns up.
        name_count = 0
        while name_count < len(self.names):
            name_count = len(self.names)
            self._walk(roots)

    def changed_places(self, earlier: "Snapshot") -> set[Location]:
        """Return the locations that both snapshots have, but with different values."""
        now = self._fingerprints
        before = earlier._fingerprints
        shared = now.keys() & before.keys()
        return {location for location in shared if now[location] != before[location]}

    def note_variables(self) -> None:
        """Record the present values of the Keras variables. Otherwise only identities count."""
        for variable in self.variables:
            self._fingerprints[id(variable), None] = _fingerprint(variable.numpy())

    def _walk(self, roots: Sequence[object]) -> None:
        """Record every value that can be reached from `roots`, forgetting any earlier walk."""
        self.variables: list[keras.Variable] = []
        self.globals: dict[Global, object] = {}
        self._fingerprints: dict[Location, object] = {_ROOTS: _fingerprint_each(roots)}
        self._visited: dict[int, object] = {}  # keeps objects alive, so that no `id` is used again
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if type(value) in _SCALARS or id(value) in self._visited:
                continue
            self._visited[id(value)] = value
            waiting.extend(self._visit(value))

    def _visit(self, value: Any) -> list[object]:
        """Record what one object holds, and return the objects that are to be visited from it."""
        if isinstance(value, keras.Variable):
            self.variables.append(value)
            return []
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, types.ModuleType):
            return self._visit_globals(vars(value), self.names)
        if isinstance(value, type):
            return self._visit_class(value)
        if isinstance(value, dict):
            self._record(value, value)
            return [type(value), *value.values()]
        if isinstance(value, _SEQUENCES):
            self._fingerprints[id(value), None] = _fingerprint_each(value)
            return [type(value), *value]
        return self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> list[object]:
        names = _find_names_read(function.__code__)
        self.names |= names.attributes
        closure = _read_closure(function)
        self._record(function, closure)
        global_values = self._visit_globals(function.__globals__, names.globals)
        return [
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
            *closure.values(),
            *global_values,
        ]

    def _visit_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> list[object]:
        module = str(namespace.get("__name__"))
        if _is_library(module):
            return []
        values = _pick(namespace, names)
        for name, value in values.items():
            self._fingerprints[id(namespace), name] = _fingerprint(value)
            self.globals[Global(module, "", name)] = value
        return list(values.values())

    def _visit_class(self, cls: type) -> list[object]:
        if _is_library_class(cls):
            return []
        attributes = _pick(vars(cls), self.names)
        for name, value in attributes.items():
            self.globals[Global(cls.__module__, cls.__qualname__, name)] = value
        self._record(cls, attributes)
        return [*cls.__bases__, *attributes.values()]

    def _visit_instance(self, instance: Any) -> list[object]:
        attributes = _read_attributes(instance)
        if not _may_read_any_attribute(instance):
            attributes = _pick(attributes, self.names)
        variables = instance.variables if isinstance(instance, keras.Layer) else []
        self._record(instance, attributes)
        return [type(instance), *variables, *attributes.values()]

    def _record(self, owner: object, values: dict[Any, object]) -> None:
        """Record which keys `owner` has, and a fingerprint of the value at each."""
        self._fingerprints[id(owner), None] = frozenset(values)
        for key, value in values.items():
            # The tuple keeps a dict's key None apart from the None that stands for the whole dict.
            self._fingerprints[id(owner), (key,)] = _fingerprint(value)


class Watch:
    """Tells whether what some functions read has been changed, other than by those functions.

    Attributes:
        latest: The snapshot of the last check.
    """

    def __init__(self, roots: Callable[[], Sequence[object]], reads_variables: bool) -> None:
        """Watch the functions that `roots()` lists.

        With `reads_variables`, assigning to a Keras variable is a change too.
        """
        self._roots = roots
        self._reads_variables = reads_variables
        self._ignored: set[Location] = set()  # the locations that the functions change themselves
        self._has_snapshot = False
        self.latest = Snapshot([])

    def has_changed(self) -> bool:
        """Whether anything has changed since the last check. The first check finds no change."""
        is_first_check = not self._has_snapshot
        changes = self._take_snapshot() - self._ignored
        return bool(changes) and not is_first_check

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Wrap a call of the watched functions, straight after a check.

        What they change themselves, such as a count of calls or a cache, is ignored from then on.
        """
        try:
            yield
        finally:
            self._ignored |= self._take_snapshot()

    def _take_snapshot(self) -> set[Location]:
        """Replace `latest`, and return the locations whose values differ from the previous one."""
        earlier = self.latest
        self.latest = Snapshot(self._roots(), earlier.names)
        self._has_snapshot = True
        if self._reads_variables:
            self.latest.note_variables()
        return self.latest.changed_places(earlier)


def _fingerprint(value: Any) -> object:
    """Return something that stays equal while the value does: its content, or else its identity."""
    if type(value) in _SCALARS or isinstance(value, np.generic):
        return (type(value), value)
    if isinstance(value, np.ndarray):
        stride = 1 + value.nbytes // _MOST_COMPARED_BYTES
        compared = value if stride == 1 else value.flat[::stride]
        return (value.shape, value.dtype, zlib.crc32(compared.tobytes()))
    if isinstance(value, types.MethodType):  # each access to a method makes a new object
        return (id(value.__self__), id(value.__func__))
    return id(value)


def _fingerprint_each(values: Iterable[object]) -> tuple[object, ...]:
    return tuple(_fingerprint(value) for value in values)


class _NamesRead(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(1024)
def _find_names_read(code: types.CodeType) -> _NamesRead:
    """Find the names that the code and the functions within it read."""
    global_names = set()
    # Any string in the code may be a name for `getattr`.
    attributes = {constant for constant in code.co_consts if isinstance(constant, str)}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _find_names_read(constant)
            global_names |= inner.globals
            attributes |= inner.attributes
    return _NamesRead(frozenset(global_names), frozenset(attributes))


def _read_closure(function: types.FunctionType) -> dict[int, object]:
    """Return the values that a function has captured, by the index of their cells."""
    if function.__closure__ is None:
        return {}
    values = {}
    for index, cell in enumerate(function.__closure__):
        with contextlib.suppress(ValueError):  # the cell has no value yet
            values[index] = cell.cell_contents
    return values


def _read_attributes(instance: object) -> dict[str, object]:
    """Return the attributes in an object's `__dict__` and `__slots__`. No property is evaluated."""
    attributes = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(instance, "__dict__"))
    for cls in type(instance).__mro__:
        if "__slots__" not in vars(cls) or _is_library_class(cls):
            continue
        for name, member in vars(cls).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
    return attributes


def _may_read_any_attribute(instance: object) -> bool:
    """Whether the object is a library's callable or dataclass, such as a loss, but not a layer.

    A snapshot does not read a library's methods, so it cannot know which attributes they use.
    """
    cls = type(instance)
    if isinstance(instance, keras.Layer):
        return False
    if not (callable(instance) or dataclasses.is_dataclass(cls)):
        return False
    return any(_is_library_class(base) for base in cls.__mro__[:-1])  # all bases but `object`


def _pick(namespace: Any, names: Iterable[str]) -> dict[str, object]:
    """Return the namespace's entries of these names, sorted by name."""
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _is_library_class(cls: type) -> bool:
    return _is_library(str(cls.__module__))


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
