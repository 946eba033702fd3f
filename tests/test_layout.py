"""The rules of the layout that the import linter cannot see."""

import ast

import keras

import keras_es
from tests.helpers import ROOT, regression_data, small_network

PACKAGE = ROOT / "keras_es"
COMPAT = "core/compat/"
TENSORFLOW_PATCHES = "core/compat/tensorflow_patches.py"
MODULES = {
    path.relative_to(PACKAGE).as_posix(): list(ast.walk(ast.parse(path.read_text("utf-8"))))
    for path in PACKAGE.rglob("*.py")
}


def names_in(nodes):
    """The names of attributes, functions and keywords, and the texts that could be one."""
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


def private_attributes_in(nodes):
    """The private names that the code reads or sets on an object other than `self`."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg is not None:
            names.add(node.arg)
    return {name for name in names if is_private(name)}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_of_keras():
    model = keras.Sequential([small_network(), keras.layers.BatchNormalization()])
    model.compile(keras.optimizers.SGD(use_ema=True), "mse", run_eagerly=True)
    model.test_on_batch(*regression_data())
    callbacks = keras.callbacks.EarlyStopping(), keras.callbacks.BackupAndRestore("unused")
    objects = (model, *model.layers, model.optimizer, model.weights[0], *model.metrics, *callbacks)
    names = set()
    for keras_object in (*objects, keras.metrics.MeanSquaredError()):
        names.update(name for name in dir(keras_object) if is_private(name))
    return names


def test_only_compat_uses_private_names_of_keras():
    private = private_names_of_keras()
    used = set()
    for module, nodes in MODULES.items():
        used_here = private & names_in(nodes)
        assert module.startswith(COMPAT) or not used_here, module
        used |= used_here
    assert 0 < len(used) <= 45  # the fewer, the better


def test_only_the_patches_use_private_names_of_tensorflow():
    private = private_attributes_in(MODULES[TENSORFLOW_PATCHES])
    assert 0 < len(private) <= 11  # the fewer, the better
    for module, nodes in MODULES.items():
        if module != TENSORFLOW_PATCHES:
            assert not private & private_attributes_in(nodes), module


def test_only_compat_imports_private_modules():
    for module, nodes in MODULES.items():
        texts = [name for name in names_in(nodes) if isinstance(name, str)]  # for `import_module`
        for name in (*imports_in(nodes), *texts):
            if name.startswith(("keras.src", "jax._src")):
                assert module.startswith(COMPAT), (module, name)
            if name.startswith("tensorflow.python"):
                assert module == TENSORFLOW_PATCHES, (module, name)


def test_only_the_model_touches_its_private_fields():
    for module, nodes in MODULES.items():
        if module == "model.py" or module.startswith(COMPAT):
            continue
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert not ast.unparse(node.value).endswith("model"), (module, node.lineno)


def test_no_init_file_defines_a_function_or_a_class():
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
    offenders = []
    for module, nodes in MODULES.items():
        if module.endswith("__init__.py") and any(isinstance(node, definitions) for node in nodes):
            offenders.append(module)
    assert not offenders


def test_sep_cma_is_written_on_public_names_alone():
    nodes = MODULES["strategies/sep_cma.py"]
    ours = {name.rpartition(".")[2] for name in imports_in(nodes) if name.startswith("keras_es")}
    assert ours <= {*keras_es.strategies.__all__, "control_step_size", "cumulate"}
    assert not [name for name in names_in(nodes) if isinstance(name, str) and name.startswith("_")]
