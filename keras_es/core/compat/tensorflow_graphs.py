import importlib
from typing import Any


def tf_bodies_of(operation: Any) -> list[Any]:
    """List the graphs that a call, a loop or a branch runs, but for a loop's condition."""
    names = []
    for key, value in operation.node_def.attr.items():
        if key in ("f", "body", "then_branch", "else_branch"):
            names.append(value.func.name)
        elif key == "branches":
            names.extend(function.name for function in value.list.func)
    return [operation.graph._get_function(name).graph for name in names]


def has_tf_gradient(operation: Any) -> bool:
    """Whether TensorFlow has a gradient function for an operation."""
    framework = importlib.import_module("tensorflow.python.framework.ops")
    try:
        return framework.get_gradient_function(operation) is not None
    except LookupError:
        return False
