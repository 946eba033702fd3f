"""Private parts of Keras's optimizers, and the wrappers that an optimizer may come in."""

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.core.compat.overrides import Context, overriding

# Keras 3.13 lacks this class, and nothing is an instance of the empty tuple.
_MULTI_OPTIMIZER = getattr(keras.optimizers, "MultiOptimizer", ())


class Optimizer(keras.optimizers.Optimizer):
    """The base of optimizers that update all weights at once.

    Keras's public hook, `update_step`, sees one variable at a time.
    """

    def _update(
        self, gradients: list[Tensor], weights: list[Tensor], indices: list[int], rate: Tensor, /
    ) -> None:
        """Update the weights. `indices` locate them among those that `build` was given."""
        raise NotImplementedError

    def _backend_update_step(
        self, grads: list[Tensor], trainable_variables: list[Tensor], learning_rate: Tensor
    ) -> None:
        indices = [self._get_variable_index(variable) for variable in trainable_variables]
        self._update(grads, trainable_variables, indices, learning_rate)


def without_loss_scaling(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer inside a `LossScaleOptimizer`, and any other optimizer as it is."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer.inner_optimizer
    return optimizer


def updaters(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """List the optimizers inside all wrappers, which have learning rates and update the weights."""
    optimizer = without_loss_scaling(optimizer)
    if isinstance(optimizer, _MULTI_OPTIMIZER):
        return list(optimizer.optimizers)
    return [optimizer]


def updated_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """List the weights that the optimizer was built on. An unbuilt optimizer has none."""
    if not optimizer.built:
        return []
    return optimizer._trainable_variables


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """List the moving average of each of `updated_weights`. Without `use_ema` there are none."""
    if not (optimizer.built and optimizer.use_ema):
        return []
    return optimizer._model_variables_moving_average


def has_stepped(optimizer: keras.Optimizer) -> bool:
    """Whether the optimizer has been applied yet, even if it has only accumulated a gradient."""
    return bool(optimizer._iterations.numpy())


def scaling_learning_rate(optimizer: keras.Optimizer, factor: Tensor) -> Context:
    """Multiply the learning rate by a scalar within the block, even if the rate is a schedule."""
    get_stock_rate = optimizer._get_current_learning_rate

    def get_scaled_rate() -> Tensor:
        return ops.multiply(get_stock_rate(), factor)

    return overriding(optimizer, _get_current_learning_rate=get_scaled_rate)


def with_tf_strategy(optimizer: keras.Optimizer, strategy: object) -> Context:
    """Within the block, the optimizer updates under this `tf.distribute` strategy."""
    return overriding(optimizer, _distribution_strategy=strategy)
