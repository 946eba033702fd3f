"""The code in the README and the manual runs, and their links lead somewhere."""

import re

import keras
import numpy as np
import pytest

import keras_es
from tests.helpers import ROOT, class_data, compiled, small_network

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)))
def test_the_code_runs(page, tmp_path, monkeypatch):
    """The blocks of a page run in order, given the names that the pages leave to their reader."""
    monkeypatch.chdir(tmp_path)
    x, y = class_data()
    names = {"keras": keras, "keras_es": keras_es, "np": np, "x": x, "y": y}
    names["make_network"] = lambda: small_network(head="softmax")
    names["network"], names["policy"] = names["make_network"](), small_network()
    names["model"] = compiled(
        names["network"], loss="sparse_categorical_crossentropy", fitness="accuracy"
    )
    for number, block in enumerate(code_of(page)):
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    assert all(np.isfinite(weight).all() for weight in names["model"].network.get_weights())


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), f"{page} links to {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in slugs, f"{page} links to {name}#{anchor}"
