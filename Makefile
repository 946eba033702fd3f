PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extra for the backend: its GPU build, where there is an NVIDIA driver.
NVIDIA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
ON_JAX := $(filter jax,$(KERAS_BACKEND))
BACKEND := $(if $(NVIDIA),$(if $(ON_JAX),jax-cuda,cuda),$(ON_JAX))

.PHONY: demo test test-all test-slow test-jax test-hub install-tests lint bench gpu docs

demo: $(VENV)/.examples $(BACKEND:%=$(VENV)/.%)
	$(BIN)/python examples/mnist.py --data sample --epochs 15 --strategy open_es --out runs/open_es
	$(BIN)/python examples/mnist.py --data sample --epochs 15 --out runs/per_example_es

PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

# tests/tiers.py says which tests are `slow`, and which run only `once`.
test: $(VENV)/.examples $(VENV)/.test
	$(PYTEST) -m "not slow"

test-all: test test-slow test-jax test-hub

test-slow: $(VENV)/.examples $(VENV)/.test
	$(PYTEST) -m slow

test-jax: $(VENV)/.examples $(VENV)/.test $(VENV)/.jax
	KERAS_BACKEND=jax $(PYTEST) -m "not once"

# keras-hub needs an older Keras, so it has an environment of its own. It downloads two models.
test-hub:
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/.hub
	$(VENV)-hub/bin/python -m pytest -n 2 tests/hub

# Installs what test, test-slow and test-jax need, in one call of pip where they would make three.
install-tests: | $(BIN)/python
	$(INSTALL) --editable ".[examples,test,jax]"
	touch $(VENV)/.examples $(VENV)/.test $(VENV)/.jax

# Measures what docs/results.json lacks for this commit. ARGS may name cases, such as `images`.
DATA ?= data
bench: $(VENV)/.bench
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/.hub
	$(BIN)/python -m benchmarks --data $(DATA) --hub-python $(VENV)-hub/bin/python $(ARGS)

# Checks and times the strategies on the GPU, and writes runs/gpu.md. ARGS=--cpu needs no GPU.
gpu: $(VENV)/.examples $(BACKEND:%=$(VENV)/.%)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Writes the reference, and the tables of the README and the manual. It measures nothing.
docs: $(VENV)/.examples
	$(BIN)/python docs/make_reference.py
	$(BIN)/python -m benchmarks.report

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# tests/hub needs only pytest of the large extra `test`. A benchmark needs scikit-learn.
$(VENV)/.hub: setup.cfg | $(BIN)/python
	$(INSTALL) --editable ".[hub]" pytest pytest-xdist scikit-learn
	touch $@

# Installs the package with one extra, and leaves a stamp named after it.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
