"""`Layerwise`, which perturbs one layer at a time, and each example apart.

- `strategy.py`: the public class, with the formula.
- `estimator.py`: one step, which probes the stages from the last to the first.
- `stages.py`: which layers are probed together, and with how many probes.
- `probing.py`: the probes of one stage, and the gradients that they show.
- `layer_noise.py`: the noise on one layer, which is on its units or on its weights.
- `resampling.py`: the choice of the examples that have most to teach.
"""

from keras_es.strategies.layerwise.strategy import Layerwise

__all__ = ["Layerwise"]
