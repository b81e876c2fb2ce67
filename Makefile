PYTHON ?= python$(shell cat .python-version)
# docs/how-to/hosts.md says why the hosts need this version. pyenv offers a Python only when it is selected.
HOST_PYTHON ?= PYENV_VERSION=3.12 python3.12
VENV ?= .venv
BIN := $(VENV)/bin

# uv links the files of one download into every environment. Otherwise each would hold 5 GB of torch and CUDA.
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet
# Mirrors of Hugging Face may set a timeout of years, which overflows in its HTTP client.
export HF_HUB_ETAG_TIMEOUT := 600
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4

.PHONY: install install-label install-deploy demo test test-quick test-hosts test-gpu lint docs benchmark configs

install: $(VENV)/installed

install-label install-deploy: install-%: $(VENV)-%/installed

demo: $(VENV)/installed
	$(BIN)/medseg demo

test: lint
	$(PYTEST) --dist worksteal

test-quick: $(VENV)/installed-test
	$(PYTEST) --dist worksteal -m "not slow"

test-hosts: $(VENV)/installed-test install-label install-deploy
	MEDSEG_HOSTS=$(abspath $(VENV)) $(PYTEST) --dist loadfile tests/hosts/test_*.py

# It needs no real data, and fails without a usable GPU.
test-gpu: $(VENV)/installed-test
	$(BIN)/python -c "import medseg_networks, sys; sys.exit(medseg_networks.best_device().type != 'cuda' and 'no usable GPU')"
	$(BIN)/pytest tests/gpu
	$(BIN)/python -m benchmarks.gpu

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-test
	$(BIN)/zensical build --strict --clean

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks "$(CT)" "$(LABEL)" "$(ACDC)" "$(BUSI)" --nnunet "$(NNUNET)"

configs: $(VENV)/installed-test
	$(BIN)/python -m medseg_networks.bundle.configs.generate
	$(BIN)/python -m tools.reference

$(UV):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Without bytecode, the first command would spend longer compiling torch and MONAI than segmenting.
$(VENV)/installed: pyproject.toml | $(UV)
	$(INSTALL) --python $(VENV) --only-binary :all: --no-binary medseg-networks --compile-bytecode --editable .
	touch $@

# MONAI imports transformers wherever it finds it, which takes seconds, so it is installed where only its one test finds it.
$(VENV)/installed-test: $(VENV)/installed
	$(INSTALL) --python $(VENV) --editable ".[test]"
	$(INSTALL) --python $(VENV) --target $(VENV)/reference "transformers>=5.27,<6"
	touch $@

$(VENV)-%/installed: pyproject.toml apps/%/requirements.txt apps/%/no-deps.txt | $(UV)
	$(HOST_PYTHON) -m venv $(@D)
	$(INSTALL) --python $(@D) --editable . --requirement apps/$*/requirements.txt
	$(INSTALL) --python $(@D) --no-deps --requirement apps/$*/no-deps.txt
	touch $@
