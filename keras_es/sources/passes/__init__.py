"""The passes of the network over one minibatch.

To follow a candidate, read `clean.py`, which runs the network without noise, and then
`candidates.py`, which reruns it with noise. `singly.py` does that in less memory for a large
network, and `examples.py` gives each example a score of its own in any such pass.
"""

from keras_es.sources.passes.candidates import BatchPass
from keras_es.sources.passes.clean import Problem
from keras_es.sources.passes.examples import ExampleScores

__all__ = ["BatchPass", "ExampleScores", "Problem"]
