"""Temporary attributes on objects that belong to Keras or to the user."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes for a while, behind the back of Keras's tracking."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    try:
        own.update(attributes)
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
