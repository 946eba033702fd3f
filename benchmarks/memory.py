"""Peak memory of a process that trains `mlp`, at two sizes of population.

python benchmarks/memory.py                  # the table
python benchmarks/memory.py open_es 256      # one figure, in MiB
"""

import resource
import subprocess
import sys


def peak(strategy: str, population_size: int) -> float:
    import numpy as np
    from networks import cross_entropy, mlp

    import keras_es
    from keras_es.strategies import OpenES, PerExampleES

    kind = {"open_es": OpenES, "per_example_es": PerExampleES}[strategy]
    model = keras_es.ESModel(mlp(), kind(population_size=population_size))
    model.compile("adam", cross_entropy())
    rng = np.random.default_rng(0)
    x, y = rng.random((256, 28, 28, 1), "float32"), rng.integers(0, 10, 256)
    model.fit(x, y, batch_size=128, verbose=0)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main() -> None:
    for strategy in ("open_es", "per_example_es"):
        small, large = (
            float(subprocess.check_output([sys.executable, __file__, strategy, size]))
            for size in ("256", "2560")
        )
        print(f"{strategy}: {small:.0f} MiB at 256, {large:.0f} at 2,560: {large / small - 1:+.1%}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(peak(sys.argv[1], int(sys.argv[2])))
    else:
        main()
