"""Small networks that between them use every family of layer. Each builder gives (network, x)."""

import keras
import numpy as np
from keras import layers, ops

COUNT = 6


def floats(*shape):
    return np.random.default_rng(0).normal(size=(COUNT, *shape)).astype("float32")


def tokens():
    ids = np.random.default_rng(0).integers(1, 5, (COUNT, 4))
    ids[::2, -2:] = 0
    return ids.astype("int32")


def chain(x, *body):
    return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *body]), x


def conv_1d():
    return chain(
        floats(6, 2),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2, activation="tanh"),
        layers.DepthwiseConv1D(2),
        layers.SeparableConv1D(2, 2),
        layers.Conv1DTranspose(1, 2),
        layers.Flatten(),
        layers.Dense(2),
    )


def conv_2d():
    return chain(
        floats(5, 5, 2),
        layers.Conv2D(2, 2, strides=2, padding="same", activation="tanh"),
        layers.DepthwiseConv2D(2),
        layers.Conv2DTranspose(2, 2),
        layers.SeparableConv2D(2, 2),
        layers.GlobalAveragePooling2D(),
    )


def conv_3d_and_groups():
    return chain(
        floats(2, 3, 3, 1),
        layers.Conv3D(2, 2, use_bias=False),
        layers.Reshape((2, 2, 2)),
        layers.Conv2D(2, 2, groups=2),
        layers.Flatten(),
    )


def normalisations():
    return chain(
        floats(3) + 1,
        layers.Dense(4, "tanh"),
        layers.BatchNormalization(),
        layers.Dense(4),
        layers.LayerNormalization(),
        layers.RMSNormalization(),
        layers.PReLU(),
        layers.Dense(2),
    )


def attention():
    ids = keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 3, mask_zero=True, embeddings_initializer="glorot_normal")(ids)
    x = x + layers.MultiHeadAttention(1, 2)(x, x)
    x = layers.GlobalAveragePooling1D()(layers.Dense(3, "tanh")(x))
    return keras.Model(ids, layers.Dense(2)(x)), tokens()


def masked_rnn():
    return chain(
        tokens(),
        layers.Embedding(5, 2, mask_zero=True, embeddings_initializer="glorot_normal"),
        layers.Bidirectional(layers.GRU(1, return_sequences=True)),
        layers.LSTM(2),
    )


def kinds_of_cell():
    return chain(
        floats(3, 2),
        layers.SimpleRNN(2, return_sequences=True, go_backwards=True),
        layers.GRU(2, reset_after=False),
    )


def causal_tokens():
    """With a target for each position, as `floats(3, 2)` has."""
    inputs = keras.Input((3, 2))
    x = layers.Dense(2, "tanh")(inputs)
    x = x + layers.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True)
    return keras.Model(inputs, layers.Dense(2)(x)), floats(3, 2)


def batch_norm_after_the_first():
    norm = layers.BatchNormalization(scale=False, center=False)
    return chain(floats(3), layers.Dense(4), norm, layers.Activation("tanh"), layers.Dense(2))


class Cell(layers.Layer):
    state_size = 2

    def build(self, shape):
        self.dense = layers.Dense(2, "tanh")
        self.dense.build((None, shape[-1] + 2))

    def call(self, x, states):
        state = self.dense(ops.concatenate([x, states[0]], -1))
        return state, [state]


def dense_inside_loops():
    # The batch is as long as the sequence, so that shapes alone cannot tell rows from examples.
    return chain(floats(COUNT, 2), layers.TimeDistributed(layers.Dense(2)), layers.RNN(Cell()))


def shared_layer_and_skip():
    left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right")
    shared, inner = layers.Dense(3, "tanh"), keras.Sequential([layers.Dense(3, "tanh")])
    x = shared(left) * shared(right)
    network = keras.Model({"left": left, "right": right}, layers.Dense(2)(x + inner(x)))
    return network, {"left": floats(3), "right": floats(3)[::-1].copy()}


class Tied(keras.Model):
    """Not yet built; reads a layer's kernel itself, and has a weight of its own that acts first."""

    def __init__(self, **options):
        super().__init__(**options)
        self.gain = self.add_weight((), "ones")
        self.encoder, self.head = layers.Dense(2, "tanh"), layers.Dense(2)

    def call(self, x):
        code = self.encoder(self.gain * x)
        return self.head(ops.matmul(code, ops.transpose(self.encoder.kernel)))


def tied_and_subclassed():
    return Tied(), floats(3)


class Queries(keras.Model):
    """A Dense layer whose rows are as many as the examples, but belong to none."""

    def __init__(self):
        super().__init__()
        self.queries, self.head = layers.Dense(3), layers.Dense(2)

    def call(self, x):
        queries = self.queries(ops.convert_to_tensor(floats(2)))
        return self.head(ops.tanh(ops.matmul(x, ops.transpose(queries))))


def rows_that_are_not_examples():
    return Queries(), floats(3)


class Pull(layers.Layer):
    def call(self, x):
        self.add_loss(ops.sum(ops.square(ops.mean(x, 0) - 1)))
        return x


def penalties():
    return chain(
        floats(3),
        layers.Dense(3, "tanh", kernel_regularizer=keras.regularizers.L1L2(0.1, 0.3)),
        Pull(),
        layers.Dense(3, activity_regularizer=keras.regularizers.L2(0.2)),
        layers.Dense(2, kernel_regularizer=lambda w: ops.square(ops.sum(w) - 1)),
    )


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def altered_dense():
    network, x = chain(floats(3), Doubled(3), layers.Dense(3, lora_rank=1), layers.Dense(2))
    network.layers[1].lora_kernel_b.assign(np.ones((1, 3)))
    network.layers[2].bias.trainable = False
    return network, x


FAMILIES = [
    conv_1d,
    conv_2d,
    conv_3d_and_groups,
    normalisations,
    attention,
    masked_rnn,
    kinds_of_cell,
    batch_norm_after_the_first,
    dense_inside_loops,
    shared_layer_and_skip,
    tied_and_subclassed,
    rows_that_are_not_examples,
    penalties,
    altered_dense,
]
