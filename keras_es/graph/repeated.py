"""Tries to record the layers that a pass calls many times: shared ones, and those in RNNs."""

import contextlib

import keras
from keras import ops

from keras_es.core import Batch, Tree
from keras_es.core.trees import agrees
from keras_es.graph.network import PureNetwork, merge_calls
from keras_es.graph.records import LayerInfo
from keras_es.graph.tape import Tape
from keras_es.graph.trials import Trials


def record_repeated_layers(
    infos: list[LayerInfo], pure: PureNetwork, batch: Batch, trials: Trials, predictions: Tree
) -> dict[keras.Layer, Tape]:
    """A tape of the first batch for each of these layers that can be recorded and rerun.

    A layer can, if all its uses have one shape and a row for each example, and if a rerun with a
    movement of zero gives the `predictions`. They are tried singly only if they fail together.
    """

    def try_together(chosen: list[LayerInfo]) -> dict[keras.Layer, Tape]:
        tape = Tape(pure, uses={info.layer: info.uses() for info in chosen})
        with contextlib.suppress(Exception):  # uses of unlike shapes cannot be joined
            with trials.scope():
                tape.run(batch.x)
                records = [info.record(tape) for info in chosen]
            calls = merge_calls(record.make_calls(ops.zeros_like(record.z)) for record in records)
            if agrees(lambda: trials.run(calls), predictions):
                by_example = [record for record in records if record.z.shape[0] == batch.size]
                return {record.info.layer: tape for record in by_example}
        return {}

    if not infos:
        return {}
    tapes = try_together(infos)
    if not tapes and len(infos) > 1:
        for info in infos:
            tapes.update(try_together([info]))
    return tapes
