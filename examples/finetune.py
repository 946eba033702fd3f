"""Fine-tune a pretrained model on a file of texts, from forward passes alone or on its accuracy.

    python examples/finetune.py --data sst2.tsv --lora 4
    python examples/finetune.py --data sst2.tsv --model distilbert/distilgpt2 --lora 4
    python examples/finetune.py --data sst2.tsv --lora 4 --strategy hybrid

Needs `pip install ".[hub]"`, and texts.py beside it. The file is a table in UTF-8, with the columns
`text` and `label`. A column `split` may mark rows as `train`, and as `dev` or `test` to hold out.
An encoder, such as BERT, learns the labels. A language model learns to continue the texts.
The strategy `hybrid` takes derivatives in the network, and trains a classifier on accuracy itself.
"""

import argparse
import csv
import functools
import math
import os
import sys
from pathlib import Path
from typing import Any

# TensorFlow leaves oneDNN off on many processors, where it makes matrix products faster.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
import texts

import keras_es
from keras_es.strategies import Hybrid, OpenES, PerExampleES

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STRATEGIES = {
    "per_example_es": PerExampleES(population_size=2, sigma=0.1),
    "open_es": OpenES(population_size=4, sigma=1e-3, shaping=None),
    "hybrid": Hybrid(),
}
STEPS, TIMEOUT_SECONDS = 400, 10
HYBRID_LORA_RATE = 5e-3


def find_preset(model: str) -> str:
    """keras-hub's name for it. Left alone, a download that cannot start is retried for minutes."""
    import huggingface_hub

    if (folder := Path(model).expanduser()).is_dir():
        return str(folder)
    name = model.removeprefix("hf://")
    try:
        if not isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            url = huggingface_hub.hf_hub_url(name, "config.json")
            huggingface_hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        raise ValueError(
            f"{model} is no folder, and could not be fetched from Hugging Face: {error}\n"
            "Check the name, or download the model's files elsewhere and pass --model FOLDER."
        ) from error
    return f"hf://{name}"


def task_class(backbone: keras.Model) -> Any:
    """keras-hub's text classifier for the backbone, or else its causal language model."""
    from keras_hub import models

    tasks: list[Any] = [task for task in vars(models).values() if isinstance(task, type)]
    for kind in (models.TextClassifier, models.CausalLM):
        for task in tasks:
            if issubclass(task, kind) and task.backbone_cls is type(backbone):
                return task
    raise ValueError(f"keras-hub cannot classify or continue texts with {type(backbone).__name__}.")


def classifier(backbone: keras.Model, classes: int) -> keras.Model:
    """It reads the mean of the tokens, which needs less training than the first token does."""
    if hasattr(backbone, "pooled_dense"):  # it serves the first token only
        backbone.pooled_dense.trainable = False
    tokens = backbone(backbone.input)
    tokens = tokens["sequence_output"] if isinstance(tokens, dict) else tokens
    is_real = keras.ops.cast(backbone.input["padding_mask"], "bool")
    mean = keras.layers.GlobalAveragePooling1D()(tokens, mask=is_real)
    head = keras.layers.Dense(classes, kernel_initializer="zeros", name="head")
    return keras.Model(backbone.input, head(mean))


def load_backbone(
    preset: str, lora: int | None, quantize: str | None, **options: Any
) -> keras.Model:
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(preset, **options)
    if quantize == "int8":  # rounding the activations too would add noise to every score
        config = keras.quantizers.Int8QuantizationConfig(activation_quantizer=None)
        backbone.quantize(config=config)
    elif quantize:
        backbone.quantize(quantize)
    if lora:
        backbone.enable_lora(lora)
    return backbone


def encode(task: Any, preset: str, rows: np.ndarray, length: int) -> Any:
    """The model's inputs. For a language model, also the next tokens and which of them count."""
    encoded = task.preprocessor_cls.from_preset(preset, sequence_length=length)(rows.tolist())
    return keras.tree.map_structure(keras.ops.convert_to_numpy, encoded)


def rows_of(data: Any, rows: np.ndarray) -> Any:
    return keras.tree.map_structure(lambda array: None if array is None else array[rows], data)


def token_loss() -> keras.Loss:
    """Its mean is over the real tokens, so that its exponential is the perplexity."""
    return keras.losses.SparseCategoricalCrossentropy(
        from_logits=True, reduction="mean_with_sample_weight"
    )


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a pretrained model without backprop.")
    option = parser.add_argument
    option("--data", type=Path, required=True, help="a table with the columns text and label")
    option("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    option("--lora", type=int, metavar="RANK", help="train LoRA factors, and freeze the rest")
    option("--quantize", type=str.lower, choices=["int8", "int4"], help="needs --lora")
    option(
        "--strategy", type=str.lower, choices=STRATEGIES, help="by default, one without backprop"
    )
    option("--steps", type=int, default=STEPS)
    option("--length", type=int, default=32, help="the tokens of a text that the model reads")
    option("--seed", type=int, default=0)
    option("--out", type=Path, default="runs/finetune", help="the folder to write to")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    if args.steps < 1 or args.length < 3 or (args.lora is not None and args.lora < 1):
        parser.error("--steps and --lora must be at least 1, and --length at least 3")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    if args.quantize and not args.lora:
        parser.error("quantised weights are integers and cannot be trained; add --lora 4")
    return args


def wrapped(network: keras.Model, has_head: bool, strategy: str | None = None) -> keras_es.ESModel:
    """Few candidates on many examples learn more than many on a few.

    Credit for each example pays for a new head. It gained nothing for a language model.
    """
    if strategy is None:
        strategy = "per_example_es" if has_head else "open_es"
    fitness = "accuracy" if has_head and strategy == "hybrid" else None
    return keras_es.ESModel(network, STRATEGIES[strategy], fitness=fitness)


def batch_size_for(has_head: bool) -> int:
    return 16 if has_head else 1


def make_optimizer(
    steps: int, has_lora: bool, has_head: bool, strategy: str | None = None
) -> keras.Optimizer:
    """A new head must go far. The pretrained layers' estimate is noisy, so they move little."""

    def decaying(kind: Any, rate: float) -> keras.Optimizer:
        rate *= min(1, math.sqrt(STEPS / steps))  # so that the noise adds up to no more
        return kind(keras.optimizers.schedules.CosineDecay(rate, steps))

    adam = functools.partial(decaying, keras.optimizers.Adam)
    if strategy == "hybrid":
        return adam(HYBRID_LORA_RATE if has_lora else 5e-5)
    if not has_head:
        return decaying(keras.optimizers.SGD, 5e-3) if has_lora else adam(2e-5)
    rest, head = adam(2e-3 if has_lora else 2e-6), {"head/.*": adam(0.02)}
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(rest, head))


def prepare(args: argparse.Namespace) -> tuple[keras.Model, Any, Any, list[str] | None]:
    """The network, the data to train on, the data to hold out, and the classes if there are any."""
    try:
        table = texts.read_table(args.data.expanduser())
        train, held_out = texts.split(table)
    except (ValueError, OSError, csv.Error) as error:
        raise ValueError(f"Cannot use {args.data} as a table in UTF-8. {error}") from error
    args.out.mkdir(parents=True, exist_ok=True)
    preset = find_preset(args.model)
    backbone = load_backbone(preset, args.lora, args.quantize)
    task, classes = task_class(backbone), None
    if args.length > (most := getattr(backbone, "max_sequence_length", math.inf)):
        raise ValueError(f"The model reads at most {most} tokens. Lower --length.")
    data = encode(task, preset, table.texts, args.length)
    if hasattr(task, "generate"):
        network = task(backbone, preprocessor=None)
    else:
        classes, labels = texts.class_numbers(table, train, held_out)
        network, data = classifier(backbone, len(classes)), (data, labels, None)
    return network, rows_of(data, train), rows_of(data, held_out), classes


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    keras.utils.set_random_seed(args.seed)
    try:
        network, train, held_out, classes = prepare(args)
    except ImportError as error:
        sys.exit(f'error: {error}. Run: pip install ".[hub]"')
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    model = wrapped(network, bool(classes), args.strategy)
    optimizer = make_optimizer(args.steps, bool(args.lora), bool(classes), args.strategy)
    loss = keras.losses.SparseCategoricalCrossentropy(True) if classes else token_loss()
    model.compile(optimizer, loss, metrics=["accuracy"] if classes else None)
    batch_size = batch_size_for(bool(classes))

    def measured() -> str:
        x, y, weights = held_out
        logs = model.evaluate(x, y, 16, verbose=0, sample_weight=weights, return_dict=True)
        if classes:
            return f"accuracy: {logs['accuracy']:.4f}"
        return f"perplexity: {math.exp(logs['loss']):.1f}"

    print(f"Before training, held-out {measured()}", flush=True)
    x, y, weights = rows_of(train, np.arange(args.steps * batch_size) % len(train[1]))
    verbose = 1 if sys.stdout.isatty() else 2
    model.fit(x, y, batch_size, sample_weight=weights, shuffle=False, verbose=verbose)

    network.save(args.out / "network.keras")
    print(f"Wrote network.keras to {args.out}")
    if classes:
        print(f"Its logits are for the classes {classes}")
    print(f"held-out {measured()}")


if __name__ == "__main__":
    main()
