"""What the analysis has found out about one layer."""

from typing import NamedTuple

import keras

from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.credits import Credit
from keras_es.network.followers import Followers
from keras_es.network.perturbations import NodePerturbation, Perturbation
from keras_es.network.tokens import Reach


class LayerInfo(NamedTuple):
    """Of an adapted layer whose weights nothing else reads."""

    adapter: LayerAdapter
    shared_input: bool  # no trainable weight acts before it, so all candidates feed it alike
    independent: bool = False  # it has been seen that its row i acts on prediction i alone
    credit: type[Credit] | None = None  # how candidates credit it to each example
    followers: Followers = Followers()
    elementwise: bool = False
    kind: type[Perturbation] = NodePerturbation
    reach: Reach = Reach.ALL
    norm: keras.Layer | None = None  # the BatchNorm that alone reads its output
    held: bool = False  # it is a BatchNorm whose statistics the candidates take from the clean pass
    is_last: bool = False  # all weights reach the predictions through its one row of units

    def record(self) -> Perturbation:
        return self.kind(self.adapter, self.followers, self.elementwise)
