"""Changes an object's attributes for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from typing import Any

Context = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes within the block, unseen by Keras's tracking."""
    namespace = vars(target)
    originals = {name: namespace[name] for name in attributes if name in namespace}
    try:
        namespace.update(attributes)
        yield
    finally:
        for name in attributes:
            namespace.pop(name, None)
        namespace.update(originals)
