"""The rules of the layout that the import linter cannot see."""

import ast

import keras

import keras_es
from tests.helpers import ROOT, regression_data, small_network

PACKAGE = ROOT / "keras_es"
MODULES = {
    path.relative_to(PACKAGE).as_posix(): list(ast.walk(ast.parse(path.read_text("utf-8"))))
    for path in PACKAGE.rglob("*.py")
}


def names_in(nodes):
    """Of attributes, functions and keywords, and texts that could name one."""
    fields = {
        ast.Attribute: "attr",
        ast.FunctionDef: "name",
        ast.keyword: "arg",
        ast.Constant: "value",
    }
    return {getattr(node, fields[type(node)]) for node in nodes if type(node) in fields}


def imports_in(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_only_compat_uses_private_names_of_keras():
    model = keras.Sequential([small_network(), keras.layers.BatchNormalization()])
    model.compile(keras.optimizers.SGD(use_ema=True), "mse", run_eagerly=True)
    model.test_on_batch(*regression_data())
    callbacks = keras.callbacks.EarlyStopping(), keras.callbacks.BackupAndRestore("unused")
    things = (model, *model.layers, model.optimizer, model.weights[0], *model.metrics, *callbacks)
    private = {name for thing in (*things, keras.metrics.MeanSquaredError()) for name in dir(thing)}
    private = {name for name in private if name[0] == "_" and name[1] != "_"}
    assert 0 < len(private & names_in(MODULES["core/compat.py"])) <= 45  # the fewer, the better
    others = {module: nodes for module, nodes in MODULES.items() if module != "core/compat.py"}
    assert not {(module, name) for module in others for name in private & names_in(others[module])}
    for module, nodes in others.items():
        hidden = ("keras.src", "tensorflow.python", "jax._src")
        assert not [name for name in imports_in(nodes) if name.startswith(hidden)], module


def test_only_the_model_touches_its_private_fields():
    for module, nodes in MODULES.items():
        for node in nodes if module not in ("model.py", "core/compat.py") else ():
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert not ast.unparse(node.value).endswith("model"), (module, node.lineno)


def test_sep_cma_is_written_on_public_names_alone():
    nodes = MODULES["strategies/sep_cma.py"]
    ours = {name.rpartition(".")[2] for name in imports_in(nodes) if name.startswith("keras_es")}
    assert ours <= set(keras_es.strategies.__all__)
    assert not [name for name in names_in(nodes) if isinstance(name, str) and name.startswith("_")]
