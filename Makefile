# Each target first installs what it needs into .venv, at the versions in locks/, and again when
# they or pyproject.toml change.
#
#   make demo             play CartPole-v1 and log its performance to runs/demo.csv (no torch needed)
#   make test             the tests that carry no marker, on two cores; ARGS goes to pytest
#   make test-outside     the tests of outside env libraries, in .venv-outside
#   make test-recent      those of libraries that cannot share it, in .venv-recent (needs Python 3.11)
#   make test-oldest      the core tests on the minimum versions, in .venv-oldest (needs micromamba)
#   make test-lerobot     the tests against LeRobot itself, in .venv-lerobot (needs micromamba)
#   make test-text        those of real language models, llama.cpp and text games, in .venv-text
#                         (needs micromamba, and downloads a model of 270 MB)
#   make test-installed   the README and the commands, from a wheel and from a git URL
#   make test-browser     the page of episodes, in the chromium on PATH
#   make lint             ruff, mypy and import-linter (needs Python 3.11)
#   make bench            every benchmark, or BENCHMARKS="replay logs"; ARGS goes to each
#   make gpu              the CUDA tests and the GPU benchmarks, as one table; small without a GPU
#   make lock             rewrite locks/ with the newest versions; UPGRADE= keeps those that still fit

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK ?= locks/dev.txt
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
# As constraints, a lock decides the versions, and each target still installs only what it needs.
PIP := $(BIN)/python $(PIP_INSTALL) --constraint $(LOCK) --build-constraint $(LOCK)
LOCK_HINT := { echo 'After changing a dependency, run: make lock UPGRADE=' >&2; exit 1; }
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest

# On Linux, PyPI's torch is a CUDA build of several gigabytes, so the CPU build is taken instead.
# For the CUDA build: make test TORCH_BUILD=
TORCH := $(shell grep -m 1 -o 'torch==[0-9.]*' pyproject.toml)
TORCH_BUILD ?= $(if $(filter Linux,$(shell uname -s)),+cpu)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

BENCHMARKS ?= $(filter-out gpu,$(sort $(basename $(notdir $(wildcard benchmarks/[a-z]*.py)))))

.PHONY: demo test test-outside outside-tests test-recent recent-tests test-oldest oldest-tests \
	test-lerobot lerobot-tests test-text text-tests test-installed test-browser lint bench gpu \
	gpu-table cuda-jax lock

demo: $(VENV)/.has-trajkit
	$(BIN)/trajkit rollout CartPole-v1 --envs 16 --episodes 2000 --csv runs/demo.csv
	@echo "These figures are the last row of runs/demo.csv"

# Compiled first, or with PYTHONDONTWRITEBYTECODE every worker process would compile trajkit anew.
test: $(VENV)/.has-dev
	@$(BIN)/python -m compileall -q src tests
	$(PYTEST) -n 2 --dist worksteal $(ARGS)

# These tests import little of what they install, so modules are compiled when first imported.
MAKE_LAZILY = PIP_COMPILE=false PYTHONDONTWRITEBYTECODE= $(MAKE)

test-outside:
	$(MAKE_LAZILY) outside-tests VENV=.venv-outside LOCK=locks/outside.txt

# The files are named, since the others import packages that this environment lacks.
OUTSIDE_TESTS := $(shell grep -rl --include='test_*.py' --exclude-dir=recent --exclude-dir=oldest \
	--exclude-dir=text -e 'mark\.outside' -e 'import .*marked' tests)
outside-tests: $(VENV)/.has-outside
	$(PIP) --no-deps --ignore-requires-python mlagents-envs==1.1.0
	$(PYTEST) -n 2 --dist worksteal -m outside $(sort $(OUTSIDE_TESTS)) $(ARGS)

test-recent:
	$(MAKE_LAZILY) recent-tests VENV=.venv-recent LOCK=locks/recent.txt

# With their dependencies, these three would bring W&B and CUDA builds of torch.
recent-tests: $(VENV)/.has-recent
	$(PIP) --no-deps mjlab==1.6.1 rsl-rl-lib==5.4.2 pufferlib-core==3.0.23
	$(PYTEST) -n 2 --dist worksteal -m 'not (ray or slow)' -k 'not ppo_example' \
		tests/outside/recent tests/outside/test_gymnax.py tests/io/test_minari.py $(ARGS)
	$(PYTEST) -m outside -k 'lstm or each_lane' tests/outside/test_compiled_libraries.py

test-oldest:
	$(MAKE_LAZILY) oldest-tests VENV=.venv-oldest LOCK=locks/oldest.txt

# Between them, these use each dependency. The stored files were written under later versions.
CORE_TESTS := checkpoint spaces torch outside/oldest outside/test_jax_envs.py cli/test_plot.py \
	data/test_trajectory_batch.py data/test_validation.py evaluation/test_video.py \
	io/test_files.py io/test_from_arrays.py io/lerobot performance/test_aggregate.py \
	performance/test_csv_output.py performance/test_log.py performance/test_read_log.py \
	performance/test_write_row.py replay/test_buffer.py returns/test_estimators.py \
	sampler/test_collector.py sampler/multi_agent/test_logs.py stepping/test_true_data.py \
	stored/test_checkpoint_version_1.py stored/test_pickles_0_2.py testing/test_plugin.py \
	testing/test_strategies.py text/test_rollouts.py text/test_server_model.py \
	outside/test_to_jax.py stepping/test_tensor_blocks.py util/test_file_locks.py util/test_jit.py \
	view/test_dataframe.py view/test_episode.py view/test_frames.py
oldest-tests: $(VENV)/.has-oldest
	$(PIP) --no-deps --ignore-requires-python mlagents-envs==1.1.0
	$(PYTEST) -n 2 --dist worksteal -m 'not (ray or slow)' -k 'not (mujoco or atari)' \
		$(addprefix tests/,$(CORE_TESTS)) $(ARGS)

test-lerobot:
	$(MAKE_LAZILY) lerobot-tests VENV=.venv-lerobot LOCK=locks/lerobot.txt

lerobot-tests: $(VENV)/.has-lerobot
	$(PYTEST) -m lerobot tests/outside/lerobot $(ARGS)

test-text:
	$(MAKE_LAZILY) text-tests VENV=.venv-text LOCK=locks/text.txt

text-tests: $(VENV)/.has-text
	PATH="$(abspath $(BIN)):$$PATH" $(PYTEST) -m text tests/outside/text $(ARGS)

test-installed: $(VENV)/.has-dev
	$(PYTEST) -m installed tests/test_installed.py $(ARGS)

test-browser: $(VENV)/.has-dev
	$(PYTEST) -m browser tests/view $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `compiled` needs gymnax, which is in the outside tests' environment.
bench: $(VENV)/.has-bench
ifneq ($(filter compiled,$(BENCHMARKS)),)
	$(MAKE_LAZILY) .venv-outside/.has-outside VENV=.venv-outside LOCK=locks/outside.txt
endif
	@set -e; for name in $(BENCHMARKS); do \
		echo "== python -m benchmarks.$$name $(ARGS)"; \
		bin=$(BIN); [ $$name != compiled ] || bin=.venv-outside/bin; \
		OMP_NUM_THREADS=1 $$bin/python -m benchmarks.$$name $(ARGS); \
	done

# With a GPU, torch's CUDA build gets an environment of its own, and JAX gets its CUDA plugin.
HAS_GPU = $(filter GPU,$(shell nvidia-smi -L 2>/dev/null))
gpu:
	$(MAKE_LAZILY) $(if $(HAS_GPU),cuda-jax,.venv-outside/.has-outside) \
		VENV=.venv-outside LOCK=locks/outside.txt
	$(MAKE) gpu-table $(if $(HAS_GPU),VENV=.venv-gpu TORCH_BUILD=)

cuda-jax: $(VENV)/.has-outside
	$(PIP) 'jax[cuda12]'

gpu-table: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.gpu --jax-python .venv-outside/bin/python $(ARGS)

# Each lock holds for every platform, and for Python 3.10 and later. uv has an environment of its
# own, so that this works whatever state the locks are in.
UPGRADE ?= --upgrade
COMPILE := .venv-lock/bin/uv pip compile pyproject.toml --group install --quiet $(UPGRADE) \
	--universal --python-version 3.10 --no-python-downloads --no-annotate \
	--custom-compile-command 'make lock'
lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/python $(PIP_INSTALL) 'uv>=0.8'
	$(COMPILE) --extra dev --extra bench --extra trackers --output-file locks/dev.txt
	$(COMPILE) --extra outside --output-file locks/outside.txt
	$(COMPILE) --extra recent --output-file locks/recent.txt
	$(COMPILE) --extra with-lerobot --output-file locks/lerobot.txt
	$(COMPILE) --extra with-text --output-file locks/text.txt
	$(COMPILE) --extra oldest --resolution lowest-direct --output-file locks/oldest.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit(sys.argv[1])' \
		'trajkit needs Python 3.10 or later. Name one: make PYTHON=python3.12'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-pip: $(LOCK) | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --constraint $(LOCK) pip
	@touch $@

$(VENV)/.has-trajkit: pyproject.toml $(VENV)/.has-pip
	$(PIP) --editable . || $(LOCK_HINT)
	@touch $@

# A mirror or a wheel folder in pip's own configuration comes before PyTorch's index. That index
# may lack the locked versions of torch's dependencies, so they are installed in a second step.
$(VENV)/.has-torch: pyproject.toml $(VENV)/.has-pip
ifneq ($(TORCH_BUILD),)
	$(PIP) --no-deps $(TORCH)$(TORCH_BUILD) 2>/dev/null || \
		$(PIP) --no-deps $(TORCH)$(TORCH_BUILD) --index-url $(TORCH_INDEX)
endif
	$(PIP) $(TORCH)$(TORCH_BUILD)
	@touch $@

$(addprefix $(VENV)/.has-,dev bench outside recent trackers): $(VENV)/.has-%: $(VENV)/.has-torch
	$(PIP) --editable '.[$*]' || $(LOCK_HINT)
	@touch $@ $(VENV)/.has-trajkit

# Python and torch come from conda-forge, which has CPU builds of old torches, and of torchvision.
MICROMAMBA := micromamba create --quiet --yes --prefix $(abspath $(VENV)) --override-channels \
	--channel conda-forge pip
OLDEST_PYTHON := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
OLDEST_TORCH := $(shell sed -n 's/^torch = \["torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
$(VENV)/.has-oldest: pyproject.toml $(LOCK)
	$(MICROMAMBA) python=$(OLDEST_PYTHON) 'pytorch==$(OLDEST_TORCH)=cpu_generic*'
	$(BIN)/python $(PIP_INSTALL) --constraint $(LOCK) pip
	$(PIP) --editable '.[oldest]' || $(LOCK_HINT)
	@touch $@

TORCHVISION := $(shell grep -m 1 -o 'torchvision==[0-9.]*' pyproject.toml)
$(VENV)/.has-lerobot: pyproject.toml $(LOCK)
	$(MICROMAMBA) python=3.12 'py$(TORCH)=cpu*' '$(TORCHVISION)=cpu*'
	$(BIN)/python $(PIP_INSTALL) --constraint $(LOCK) pip
	$(PIP) --editable '.[with-lerobot]' || $(LOCK_HINT)
	@touch $@

$(VENV)/.has-text: pyproject.toml $(LOCK)
	$(MICROMAMBA) python=3.11 'py$(TORCH)=cpu*' 'llama.cpp=9222=cpu*'
	$(BIN)/python $(PIP_INSTALL) --constraint $(LOCK) pip
	$(PIP) --editable '.[with-text]' || $(LOCK_HINT)
	@touch $@
