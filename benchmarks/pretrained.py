"""The memory and the time of fine-tuning pretrained models. Run nothing else meanwhile.

    python benchmarks/pretrained.py [RUN ...]

It needs `pip install ".[hub]"`, and downloads DistilGPT2 and MiniLM. Tokens are drawn at random.
"""

import time
import timeit
from collections.abc import Iterator
from typing import Any

import keras
import keras_hub
import numpy as np
import runs
from memory import apart, peak_mib
from speed import Timer, medians

import keras_es
from keras_es.strategies import OpenES

GPT2, MINILM = "hf://distilbert/distilgpt2", "hf://sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH, RANK, POPULATION = 16, 64, 4, 8


def texts(network: keras.Model, steps: int) -> Any:
    shape = (BATCH * steps, LENGTH)
    tokens = np.random.default_rng(0).integers(1, 30_000, shape, "int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens), "segment_ids": 0 * tokens}
    is_classifier = len(network.output_shape) == 2
    return {name: x[name] for name in network.input}, tokens[:, 0] % 2 if is_classifier else tokens


def compiled(network: keras.Model, strategy: Any, optimizer: Any) -> keras.Model:
    """Without a strategy, it is plain Keras, which is the leaner without XLA on a CPU."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if strategy:
        model = keras_es.ESModel(network, strategy)
        model.compile(optimizer, loss)
        return model
    keras.Model.compile(network, optimizer, loss, jit_compile=keras.backend.backend() == "jax")
    return network


def peak(method: str, quantized: bool) -> float:
    backbone = keras_hub.models.Backbone.from_preset(GPT2)
    if quantized:
        backbone.quantize(config=keras.quantizers.Int8QuantizationConfig(activation_quantizer=None))
        backbone.enable_lora(RANK)
    network = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    strategy = OpenES(population_size=2, sigma=1e-3, shaping=None) if method == "ours" else None
    model = compiled(network, strategy, keras.optimizers.SGD(1e-6))
    run = model.evaluate if method == "inference" else model.fit
    run(*texts(network, 2), batch_size=BATCH, verbose=0)
    return peak_mib()


def memory() -> Iterator[str]:
    for quantized in (False, True):
        peaks = {name: apart(peak, name, quantized) for name in ("inference", "backprop", "ours")}
        ratios = (
            f"{name} {mib:.0f} MiB ({peaks['ours'] / mib:.2f} x)" for name, mib in peaks.items()
        )
        yield f"{'LoRA over int8' if quantized else 'all weights'}: {', '.join(ratios)}"


def classifier() -> keras.Model:
    return keras_hub.models.BertTextClassifier.from_preset(MINILM, num_classes=2, preprocessor=None)


def last_block() -> Iterator[str]:
    network = classifier()
    block = network.backbone.transformer_layers[-1]
    network.backbone.trainable, block.trainable = False, True
    x, y = texts(network, 1)

    def timer(function: Any, *arguments: Any) -> Timer:
        function(*arguments)
        return lambda: 1000 * timeit.timeit(lambda: function(*arguments), number=2) / 2

    inputs = keras.Input((LENGTH, network.backbone.hidden_dim))
    alone = compiled(keras.Model(inputs, block(inputs)), None, None)
    hidden = np.random.default_rng(0).standard_normal((BATCH, *inputs.shape[1:]), "float32")
    model = compiled(network, OpenES(population_size=POPULATION), "sgd")
    step, whole, own = medians(
        timer(model.train_on_batch, x, y),
        timer(compiled(network, None, None).predict_on_batch, x),
        timer(alone.predict_on_batch, hidden),
    )
    yield (
        f"a step takes {step:.0f} ms, a pass {whole:.0f} ms and the block {own:.0f} ms: "
        f"{step / (whole + POPULATION * own):.2f} times one pass and the block's for each candidate"
    )


def first_step(strategy: Any) -> float:
    network = classifier()
    network.backbone.enable_lora(RANK)
    model, start = compiled(network, strategy, "adam"), time.perf_counter()
    model.fit(*texts(network, 1), batch_size=BATCH, verbose=0)
    return time.perf_counter() - start


def wait() -> str:
    backprop, ours = apart(first_step, None), apart(first_step, "auto")
    return f"{ours:.1f} s, which is {ours / backprop:.1f} times backprop's"


if __name__ == "__main__":
    runs.main(__doc__, {"memory": memory, "last_block": last_block, "wait": wait})
