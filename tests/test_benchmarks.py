"""The machinery of the benchmarks: choosing, resuming, and writing the docs' tables."""

import json
import subprocess

import numpy as np
import pytest

from benchmarks import GPU_RESULTS, RESULTS, report
from benchmarks.__main__ import main, select
from benchmarks.common import runner
from benchmarks.common.store import Store, package_commit, read_entries
from benchmarks.common.tuning import LOWER, grid, tune
from benchmarks.experiments.decisions.problems import Grid
from benchmarks.rivals.decision_losses import spo_plus
from tests.helpers import ROOT


@pytest.fixture
def file(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def measured(monkeypatch):
    """Notes the names of the cases in place of measuring them. `OpenES` fails."""
    names = []

    def measure(case, folder, hub_python):
        names.append(case.name)
        if case.name.endswith("open_es"):
            raise subprocess.CalledProcessError(1, "python", stderr="the traceback")
        return {"result": len(case.name)}

    monkeypatch.setattr(runner, "measure", measure)
    return names


def test_a_case_is_measured_in_its_own_process_and_recorded_with_its_source(file):
    main(["breadth/unlike_units/open_es", "--results", str(file)])
    (entry,) = json.loads(file.read_text()).values()
    head = subprocess.check_output(["git", "log", "-1", "--format=%H", "keras_es"], cwd=ROOT)
    assert entry["commit"][:7] == head.decode()[:7]
    assert entry["seeds"] == [0] and "tensorflow" in entry["machine"]
    (run,) = entry["result"]["runs"]
    assert 0 < run["test"] < 0.1  # an output of zero has an error of 0.55


def test_a_run_resumes_and_measures_anew_what_is_from_another_commit(file, measured):
    Store(file, package_commit()).add("breadth/ranker/default", {"result": "kept"})
    Store(file, "0000000").add("breadth/ranker/rival", {"result": "stale"})
    main(["breadth/ranker/default", "breadth/ranker/r*", "--results", str(file)])
    assert measured == ["breadth/ranker/rival"]
    results = [entry["result"] for entry in read_entries(file).values()]
    assert results == ["kept", len("breadth/ranker/rival")]


def test_a_case_that_fails_is_named_and_the_others_are_kept(file, measured, capsys):
    with pytest.raises(SystemExit, match="failed: breadth/ranker/open_es"):
        main(["breadth/ranker", "--results", str(file)])
    assert list(read_entries(file)) == ["breadth/ranker/default", "breadth/ranker/rival"]
    assert "the traceback" in capsys.readouterr().err


def test_missing_data_is_named_with_its_source_and_no_result_is_lost(file, measured, tmp_path):
    Store(file, "0000000").add("breadth/battery/default", {"result": "kept"})
    before = file.read_text()
    with pytest.raises(SystemExit, match=r"energy\.npz is missing.*predopt-benchmarks"):
        main(["breadth", "--results", str(file), "--data", str(tmp_path)])
    assert file.read_text() == before and not measured


def test_an_unknown_name_is_refused():
    with pytest.raises(SystemExit, match=r"No case is named 'breadth/rank'.*--list"):
        select(["breadth/ranker", "breadth/rank"])


def test_settings_are_chosen_on_validation_data_with_the_first_seed():
    def trial(seed, rate):
        return {"validation": abs(rate - 2) + seed, "test": rate}

    result = tune(trial, grid(rate=[1, 2, 3]), (4, 5), LOWER)
    assert result["settings"] == {"rate": 2}
    assert result["runs"] == [{"validation": 4, "test": 2}, {"validation": 5, "test": 2}]


def test_spo_plus_has_the_slope_of_its_papers_loss():
    import tensorflow as tf

    problem = Grid(0)
    true = problem.data.train.y[:1].astype(float)
    predicted = tf.Variable(problem.data.train.y[1:2])

    def loss(costs):
        best = problem.plan(true)
        return problem.value(2 * costs - true, 2 * costs - true) - np.sum((2 * costs - true) * best)

    with tf.GradientTape() as tape:
        value = spo_plus(problem.plan)(np.float32(true), predicted)
    slopes = [
        (loss(predicted.numpy() + step) - loss(predicted.numpy())) / 1e-6
        for step in 1e-6 * np.eye(40)
    ]
    assert np.any(slopes)
    np.testing.assert_allclose(tape.gradient(value, predicted)[0], np.ravel(slopes), atol=1e-4)


def test_the_docs_tables_are_those_of_the_results_of_every_case():
    entries = read_entries(RESULTS)
    assert set(entries) == {case.name for case in select(["*"])}
    for name in report.PAGES:
        page = (ROOT / name).read_text(encoding="utf-8")
        assert "<!-- table: " in page
        assert page == report.with_tables(page, entries), "Run `make docs`."
    assert len(page.splitlines()) < 300


def test_the_gpus_tables_are_those_of_its_results():
    page = (ROOT / report.GPU_PAGE).read_text(encoding="utf-8")
    assert page == report.with_tables(page, read_entries(GPU_RESULTS)), "Run `make docs`."
    assert "| passed |" in page and "FAILED" not in page


def test_no_table_is_made_from_two_commits_or_without_a_result():
    entries = read_entries(RESULTS)
    entries["scores/f1"]["commit"] = "0000000"
    with pytest.raises(SystemExit, match=r"several commits: 0000000"):
        report.render("images", entries)
    del entries["scores/f1"]
    with pytest.raises(SystemExit, match="needs the result 'scores/f1'"):
        report.render("f1", entries)
