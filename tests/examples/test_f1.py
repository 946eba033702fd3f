import f1

from tests.helpers import tensorflow_only


@tensorflow_only
def test_training_for_f1_lifts_it_far_above_the_untuned_threshold(capsys, monkeypatch, without_xla):
    (x, y), test = f1.load(0)
    rows = slice(len(x) - len(x) % 1024)  # whole batches, so each step is traced for one shape
    monkeypatch.setattr(f1, "load", lambda seed: ((x[rows], y[rows]), test))
    f1.main(["--seeds", "1", "--epochs", "6"])
    plain, tuned, weighted, ours = (
        float(line.split("F1 ")[-1].split()[0]) for line in capsys.readouterr().out.splitlines()[1:]
    )
    assert ours > plain + 0.1
    assert ours > 0.75 * max(tuned, weighted)
