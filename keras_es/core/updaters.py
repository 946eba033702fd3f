"""Looks inside the Keras optimizers that wrap others: `LossScaleOptimizer` and `MultiOptimizer`."""

import keras


def unscaled(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer without its `LossScaleOptimizer`, if it has one."""
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaled else optimizer


def updaters(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that have the learning rates and update the weights."""
    optimizer = unscaled(optimizer)
    is_several = isinstance(optimizer, keras.optimizers.MultiOptimizer)
    return list(optimizer.optimizers) if is_several else [optimizer]
