PYTHON ?= python3
COLAB_PYTHON ?= python3.13
ONLY ?= speed

BIN = .venv/bin
PYTEST = pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-quick test-torch test-install test-colab test-gpu-build \
	test-accelerator lint examples notebooks docs bench results

demo: .venv/has-demo
	$(BIN)/python examples/quickstart.py

test: .venv/has-test
	$(BIN)/$(PYTEST)

# Most of its time is compiling, so it keeps what it has compiled for the next run.
test-quick: .venv/has-test
	JAX_COMPILATION_CACHE_DIR=$(CURDIR)/.jax_cache JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
	$(BIN)/$(PYTEST) --quick

test-torch: .venv/has-torch
	$(BIN)/pytest -q -m '' tests/integration/test_torch_parity.py tests/integration/test_transformers.py

test-install:
	.ci/test_install $(PYTHON)

test-colab:
	.ci/test_colab $(COLAB_PYTHON)

# It installs nothing, since only your own environment has the JAX for your device.
test-accelerator:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) benchmarks/accelerator.py $(OPTIONS)

test-gpu-build: .venv-gpu-build/has-gpu-build
	JAX_PLATFORMS=cpu .venv-gpu-build/bin/$(PYTEST) -m gpu_build tests/gpu_build

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

examples: .venv/has-demo
	$(BIN)/python examples/convnet_linen.py
	$(BIN)/python examples/convnet_nnx.py
	$(BIN)/python examples/posthoc_sweep.py
	$(BIN)/python examples/preemptible.py "$$(mktemp -d)"

notebooks: .venv/has-dev
	. $(BIN)/activate && jupyter execute notebooks/*.ipynb

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict

bench: .venv/has-bench .venv-mergekit
	$(BIN)/python benchmarks/run.py $(ONLY)

results: .venv/has-bench
	$(BIN)/python benchmarks/run.py results

# One environment, to which each target adds the extra that it needs.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# With the CUDA plugin in .venv, JAX would look for a GPU in every other target.
.venv-gpu-build/has-gpu-build: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[gpu-build]"
	touch $@

# Its pins would change the versions of the other peers.
.venv-mergekit:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet mergekit
