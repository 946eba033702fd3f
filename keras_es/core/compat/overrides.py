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
        namespace.update(originals)  # another thread never finds one of these missing
        for name in attributes.keys() - originals.keys():
            namespace.pop(name, None)
