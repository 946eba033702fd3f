"""The code in the README and the manual trains as it says, and their links lead somewhere."""

import functools
import re
from unittest import mock

import keras
import numpy as np
import pytest

import keras_es
from tests.helpers import BACKEND, ROOT, assert_identical, class_data, compiled, small_network

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def make_network():
    """Its outputs start equal, so that the few steps of a page show in its accuracy."""
    head = keras.layers.Dense(3, "softmax", kernel_initializer="zeros")
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "tanh"), head])


def run(page):
    """Runs the blocks of a page in order, given the names that the pages leave to their reader.

    Returns the names, and the models that were compiled.
    """
    x, y = class_data(32)
    names = {"keras": keras, "keras_es": keras_es, "np": np, "x": x, "y": y}
    names.update(make_network=make_network, network=make_network(), policy=small_network())
    names["model"] = compiled(
        names["network"], loss="sparse_categorical_crossentropy", fitness="accuracy"
    )
    # On TensorFlow, XLA takes seconds for each model. Only the README's program waits for it.
    options = {"jit_compile": False} if BACKEND == "tensorflow" and page != "README.md" else {}
    compile_model = functools.partial(keras_es.ESModel.compile, **options)
    with mock.patch.object(keras_es.ESModel, "compile", autospec=True) as calls:
        calls.side_effect = compile_model
        for number, block in enumerate(code_of(page)):
            exec(compile(block, f"{page}, block {number}", "exec"), names)
    return names, [call.args[0] for call in calls.call_args_list]


def score(model, x=None, y=None):
    """A simulator's mean score. On data: accuracy if there is a fitness, else minus the loss."""
    if x is None:
        return model.evaluate(steps=32, verbose=0)
    probabilities = np.asarray(model.network(x))
    if model.fitness is not None:
        return np.mean(probabilities.argmax(1) == y)
    return np.log(probabilities[np.arange(len(y)), y]).mean()


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)))
def test_every_fit_learns_and_every_file_is_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, scores = keras_es.ESModel.fit, []

    def scored_fit(model, *data, **options):
        if not data:  # a random policy's luck would hide what a few steps teach it
            model.network.set_weights([0 * weight for weight in model.network.get_weights()])
        before = score(model, *data)
        history = fit(model, *data, **options)
        if getattr(model.strategy, "initial_seed", None) is not None:  # it draws its own start
            before = history.history["fitness"][0]
        scores.append((before, score(model, *data)))
        return history

    monkeypatch.setattr(keras_es.ESModel, "fit", scored_fit)
    names, _ = run(page)
    code = "".join(code_of(page))
    assert len(scores) == code.count(".fit(")
    assert all(after > before + 1e-4 for before, after in scores), scores
    assert all(np.isfinite(weight).all() for weight in names["model"].network.get_weights())
    for name in re.findall(r'"([\w.]+\.(?:png|chain))"', code):
        assert (tmp_path / name).stat().st_size
    for name in re.findall(r'network\.save\("(.*?)"', code):
        saved = keras.saving.load_model(name)
        assert type(saved) is keras.Sequential
        assert_identical(saved.get_weights(), names["network"].get_weights())


def test_the_published_methods_have_the_populations_and_distances_of_their_programs():
    *searches, seeds_only, hybrid = run("docs/methods.md")[1]
    assert [model.strategy.population_size for model in searches] == [100, 500, 50, 100]
    assert [model.strategy.mirrored for model in searches] == [False, True, False, True]
    assert {model.strategy.distribution for model in searches} == {"gaussian"}
    assert (seeds_only.swarm.distance, hybrid.swarm.distance) == ("weights", "wasserstein")
    assert hybrid.strategy.sigma == 1


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), f"{page} links to {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in slugs, f"{page} links to {name}#{anchor}"
