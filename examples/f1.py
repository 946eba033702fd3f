"""Train a network for F1 itself, and compare that with cross-entropy.

    python examples/f1.py

The data are 20,190 person-years of the RAND Health Insurance Experiment, which statsmodels ships.
The task is to find the few in which someone saw a doctor ten times or more.
Needs `pip install ".[examples]"`.
"""

import argparse

import keras
import numpy as np
from sklearn.metrics import f1_score, precision_recall_curve
from statsmodels.datasets import randhie

import keras_es

Split = tuple[np.ndarray, np.ndarray]


def load(seed: int) -> tuple[Split, Split]:
    table = randhie.load_pandas()
    x, y = table.exog.to_numpy("float32"), (table.endog.to_numpy() >= 10).astype("int32")
    # A family's years stand in neighbouring rows, so the split is by blocks of rows.
    block = np.arange(len(x)) // 100
    test = np.random.default_rng(seed).permutation(block.max() + 1)[block] % 4 == 0
    x = (x - x[~test].mean(0)) / x[~test].std(0)
    return (x[~test], y[~test]), (x[test], y[test])


def best_threshold(y: np.ndarray, probabilities: np.ndarray) -> float:
    precision, recall, thresholds = precision_recall_curve(y, probabilities)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(thresholds[f1[:-1].argmax()])


def compare(seed: int, epochs: int) -> dict[str, float]:
    """Each method's F1 on the test set."""
    (x, y), (x_test, y_test) = load(seed)
    keras.utils.set_random_seed(seed)
    network = keras.Sequential(
        [keras.Input(x.shape[1:]), keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")]
    )

    start = network.get_weights()

    def test_f1(threshold: float) -> float:
        return float(f1_score(y_test, network.predict_on_batch(x_test)[:, 0] >= threshold))

    network.compile(optimizer=keras.optimizers.Adam(0.01), loss="binary_crossentropy")
    network.fit(x, y, batch_size=256, epochs=epochs, verbose=0)
    scores = {
        "cross-entropy, threshold 0.5": test_f1(0.5),
        "cross-entropy, tuned threshold": test_f1(best_threshold(y, network.predict_on_batch(x))),
    }

    network.set_weights(start)
    network.compile(optimizer=keras.optimizers.Adam(0.01), loss="binary_crossentropy")
    network.fit(x, y, batch_size=1024, epochs=epochs, verbose=0, class_weight={0: 1, 1: 10})
    threshold = best_threshold(y, network.predict_on_batch(x))
    scores["cross-entropy with class weights, tuned threshold"] = test_f1(threshold)

    network.set_weights(start)
    # F1 belongs to a whole batch, so a batch must hold many positives.
    model = keras_es.ESModel(network, fitness=keras.metrics.F1Score(threshold=0.5))
    model.compile(optimizer=keras.optimizers.Adam(0.01))
    model.fit(x, y, batch_size=1024, epochs=epochs, verbose=0)
    return {**scores, "trained for F1, threshold 0.5": test_f1(0.5)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train for F1, beside cross-entropy.")
    parser.add_argument("--epochs", type=int, default=20, help="of each training")
    parser.add_argument("--seeds", type=int, default=5, help="how many splits to average over")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    runs = [compare(seed, args.epochs) for seed in range(args.seeds)]
    for method in runs[0]:
        scores = [run[method] for run in runs]
        print(f"{method}: test F1 {np.mean(scores):.3f} (standard deviation {np.std(scores):.3f})")


if __name__ == "__main__":
    main()
