"""keras-hub's models. They need another Keras than the other tests, so run `make test-hub`."""

import finetune
import keras
import numpy as np
import pytest

from keras_es.strategies import OpenES
from tests.helpers import assert_close, assert_identical, compiled, numbers, summary_of

models = pytest.importorskip("keras_hub").models

SIZES = {"vocabulary_size": 8, "num_layers": 1, "num_heads": 2, "hidden_dim": 8, "dropout": 0.0}
SIZES |= {"intermediate_dim": 8, "max_sequence_length": 6}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def padded():
    mask = np.arange(6) < np.random.default_rng(0).integers(3, 7, (16, 1))
    ids = (np.arange(16)[:, None] + np.arange(6)) % 7 + 1
    return {"token_ids": (ids * mask).astype("int32"), "padding_mask": mask}


def fit(model, steps, *batch):
    x, y, weights = finetune.rows_of(batch, np.arange(16 * steps) % 16)
    before = model.evaluate(*batch[:2], sample_weight=batch[2], verbose=0)
    model.fit(x, y, 16, sample_weight=weights, verbose=0)
    return model.evaluate(*batch[:2], sample_weight=batch[2], verbose=0) / before


def test_a_classifier_in_bfloat16_learns_and_is_saved_as_plain_keras(tmp_path):
    backbone = models.BertBackbone(**SIZES, dtype="mixed_bfloat16")
    backbone.enable_lora(2)
    backbone.pooled_dense.kernel.assign(np.eye(8))  # a new one would let next to nothing through
    network = models.BertTextClassifier(backbone, 2, dropout=0.0)
    x = padded() | {"segment_ids": np.zeros((16, 6), "int32")}
    frozen = numbers(network.non_trainable_weights)
    model = compiled(network, optimizer=keras.optimizers.Adam(0.05), loss=LOSS)
    assert fit(model, 80, x, x["token_ids"][:, 0] % 2, None) < 0.6
    assert all(v.numpy().any() for v in network.weights if v.name == "lora_kernel_b")
    assert_identical(numbers(network.non_trainable_weights), frozen)
    assert "query.lora_a (Factor): full-rank noise, credited per example" in summary_of(model)
    network.save(tmp_path / "network.keras")
    both = (
        one.predict(x, verbose=0)
        for one in (keras.saving.load_model(tmp_path / "network.keras"), network)
    )
    assert_close(*([y.astype("float32")] for y in both), 0.1)


def test_a_language_model_with_tied_embeddings_learns_the_next_token():
    network, x = models.GPT2CausalLM(models.GPT2Backbone(**SIZES), preprocessor=None), padded()
    model = compiled(network, optimizer=keras.optimizers.Adam(0.03), loss=finetune.token_loss())
    assert fit(model, 60, x, x["token_ids"] % 7 + 1, x["padding_mask"]) < 0.5
    assert "credited per token" in summary_of(model)


def test_raw_texts_are_refused_with_the_way_to_encode_them():
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good"])
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    network = models.BertTextClassifier(models.BertBackbone(**SIZES), 2, preprocessor)
    model = compiled(network, OpenES(population_size=2), loss=LOSS)
    with pytest.raises(ValueError, match=r"network\.preprocessor\(texts\)"):
        model.fit(np.array(["good", "bad"]), np.arange(2))
    assert np.isfinite(model.train_on_batch(preprocessor(["good", "bad"]), np.arange(2)))


@pytest.fixture
def reviews(tmp_path):
    words = {"good": ["wonderful", "great", "superb"], "bad": ["awful", "terrible", "boring"]}
    rows = [
        f"the {thing} is {word},{label}"
        for thing in ("film", "plot", "cast", "music", "ending")
        for label in words
        for word in words[label]
    ]
    (path := tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    return ["--data", str(path), "--out", str(tmp_path), "--length", "8", "--lora", "2"]


def figures(printed):
    return [float(line.split()[-1]) for line in printed.splitlines() if "held-out" in line]


def test_the_example_trains_minilm_over_int8(reviews, tmp_path, capsys):
    finetune.main([*reviews, "--steps", "30", "--quantize", "int8"])
    before, after = figures(capsys.readouterr().out)
    assert before < after == 1
    assert keras.saving.load_model(tmp_path / "network.keras").output_shape == (None, 2)


def test_the_example_trains_distilgpt2(reviews, capsys):
    finetune.main([*reviews, "--steps", "60", "--model", "distilbert/distilgpt2"])
    before, after = figures(capsys.readouterr().out)
    assert after < 0.95 * before


def test_a_model_that_cannot_be_fetched_names_the_way_out(reviews, monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", refuse)
    with pytest.raises(SystemExit, match=r"(?s)no route.*--model FOLDER"):
        finetune.main([*reviews, "--model", "nobody/nothing"])
