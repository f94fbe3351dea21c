PYTHON ?= python3
TEMPLATE := {{cookiecutter.project_slug}}
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet --constraint "$(CURDIR)/constraints.txt"
EXTRAS := dev,optuna,slurm,tensorboard,wandb,parquet,rl,hub
# Tests start scripts that use these, and benchmarks compare loops with them.
FRAMEWORKS := absl-py accelerate click lightning tyro
# The tools run inside the template folder, and must leave nothing there.
export RUFF_CACHE_DIR := $(CURDIR)/.ruff_cache

.PHONY: demo test test-pythons quick lint bench pin

.venv/tools: constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements-dev.txt
	touch $@

# The template's pyproject.toml is installable only once it is rendered.
.venv/project: .venv/tools $(TEMPLATE)/pyproject.toml
	rm -rf .venv/scaffold
	"$(BIN)/cookiecutter" . --no-input --output-dir .venv/scaffold project_slug=scaffold >/dev/null
	$(PIP) -e ".venv/scaffold/scaffold[$(EXTRAS)]" $(FRAMEWORKS)
	touch $@

# Each demo gets a new folder, so that nothing you did in an earlier one is lost.
demo: .venv/tools
	mkdir -p build
	set -e; out=$$(mktemp -d build/demo-XXXX); \
	"$(BIN)/cookiecutter" . --no-input --output-dir $$out project_name=Demo >/dev/null; \
	cd $$out/demo; $(PIP) -e .; "$(BIN)/python" train.py; \
	echo; echo "The project is in $$out/demo, and its results are in $$out/demo/$$(echo outputs/*/*)"

lint: .venv/project
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	cd '$(TEMPLATE)' && "$(BIN)/mypy" --cache-dir "$(CURDIR)/.mypy_cache/project"

# Three workers keep two cores busy, since tests often wait for a signal or a scheduler.
test: lint
	"$(BIN)/python" -m pytest -n 3 --dist worksteal -ra

# The oldest and the newest Python, each with conda-forge's torch for the CPU.
.venv/python-%/ready: .venv/project
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=$* pytorch-cpu pip
	$(@D)/bin/python -m pip install --quiet .venv/scaffold/scaffold cookiecutter pytest-timeout pytest-xdist tqdm
	touch $@

test-pythons: .venv/python-3.10/ready .venv/python-3.14/ready
	set -e; for ready in $^; do \
	  $$(dirname $$ready)/bin/python -m pytest -n 3 --dist worksteal -m every_python \
	    $$(grep -l every_python tests/test_*.py); \
	done

quick: lint
	"$(BIN)/python" -m pytest -n 2 --dist worksteal -m "not slow"

# make pin RELEASE=COMMIT: tests/test_releases.py then opens what that release stores.
# Set LATEST_RELEASE in tests/helpers.py to it as well.
pin:
	git archive -o tests/releases/$(RELEASE).tar.gz $(RELEASE) cookiecutter.json hooks '$(TEMPLATE)'

bench: .venv/project
	"$(BIN)/python" benchmarks/loops.py $(ARGS)
	"$(BIN)/python" benchmarks/loader.py speed skipping
