"""Private: one rule for each family of layers. `base.py` says what a rule is."""

from keras_es.rules.families import FAMILIES

__all__ = ["FAMILIES"]
