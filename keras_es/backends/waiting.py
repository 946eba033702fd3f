"""Tells the user what a slow first step is waiting for."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import keras

_PATIENCE = 20.0  # seconds

_SMALLER = "A smaller `population_size`, fewer `probes` or a smaller batch make a step quicker."


@contextlib.contextmanager
def first_step(model: keras.Model, simulates: bool, has_graph_mode: bool) -> Iterator[None]:
    """Log one warning if the block takes long. The compiler cannot be asked, or interrupted."""

    def announce() -> None:
        logging.getLogger("keras_es").warning(
            "keras_es: the first step has taken %.0f s so far. %s",
            _PATIENCE,
            _explanation(model, simulates, has_graph_mode),
        )

    timer = threading.Timer(_PATIENCE, announce)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _explanation(model: keras.Model, simulates: bool, has_graph_mode: bool) -> str:
    if simulates:
        return (
            "It is waiting for the simulator's episodes. More `workers`, shorter episodes or a "
            "smaller `population_size` make a step quicker."
        )
    if model.run_eagerly:
        return f"It is running one operation at a time. Leave out `run_eagerly`. {_SMALLER}"
    if not model.jit_compile and has_graph_mode:
        return f"It is waiting for the step to be traced, once for each shape, and run. {_SMALLER}"
    if not model.jit_compile:
        return f"It is running without XLA. Leave out `jit_compile=False`. {_SMALLER}"
    way_out = "jit_compile=False" if has_graph_mode else "run_eagerly=True"
    return (
        "It is waiting for the step to be traced and compiled by XLA, once for each shape of "
        f"batch, and run. To start without XLA, pass `{way_out}` to `compile`. {_SMALLER}"
    )
