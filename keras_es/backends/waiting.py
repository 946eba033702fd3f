"""Tells the user why a first step is taking long, and how to shorten it."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import keras

_SECONDS_BEFORE_WARNING = 20.0
_DO_LESS = "A smaller `population_size`, fewer `probes` or a smaller batch make a step quicker."


@contextlib.contextmanager
def announcing_wait(model: keras.Model, simulates: bool, has_graph_mode: bool) -> Iterator[None]:
    """Log one warning if the block takes long. The compiler cannot be asked, or interrupted."""

    def announce() -> None:
        logging.getLogger("keras_es").warning(
            "keras_es: the first step has taken %.0f s so far. %s",
            _SECONDS_BEFORE_WARNING,
            _explain_wait(model, simulates, has_graph_mode),
        )

    timer = threading.Timer(_SECONDS_BEFORE_WARNING, announce)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _explain_wait(model: keras.Model, simulates: bool, has_graph_mode: bool) -> str:
    if simulates:
        return (
            "It is waiting for the simulator's episodes. More `workers`, shorter episodes or a "
            "smaller `population_size` make a step quicker."
        )
    if model.run_eagerly:
        return f"It is running one operation at a time. Leave out `run_eagerly`. {_DO_LESS}"
    if not model.jit_compile and has_graph_mode:
        return f"It is waiting for the step to be traced and run. {_DO_LESS}"
    if not model.jit_compile:
        return f"It is running without XLA. Leave out `jit_compile=False`. {_DO_LESS}"
    way_out = "jit_compile=False" if has_graph_mode else "run_eagerly=True"
    return (
        "It is waiting for the step to be traced and compiled by XLA, and run. "
        f"To start without XLA, pass `{way_out}` to `compile`. {_DO_LESS}"
    )
