PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The versions that the tests run against. pyproject.toml allows a wider range.
TORCH := torch==2.16.0 torchvision==0.29.2

LOWEST := build/lowest
# Excluded from the quick tests, because they start Ray or track whole clips.
SLOW := actors review train/test_launch.py test_doctests.py test_packaging.py \
	looks/test_real_world_footage.py looks/test_identities.py \
	looks/test_track_classification.py job/test_hints.py
RAY_TESTS := tests/actors tests/train/test_launch.py
WORKERS ?= -n 2 --dist loadgroup
TESTS ?= tests $(addprefix --ignore=tests/,$(SLOW)) \
	-k 'not reproduces_published and not documented_integration_examples_run'

# pydensecrf2 pins a Cython whose output this Python cannot compile.
build-dense-crf = $(1)/python -m pip install --disable-pip-version-check cython setuptools && \
	CYTHON_FORCE_REGEN=1 $(1)/python -m pip install --disable-pip-version-check \
	--no-build-isolation pydensecrf2

DATA ?= data
FOOTAGE ?= $(DATA)/footage

.PHONY: install demo test test-versions test-lowest test-oldest-ray test-newest-ray lint tools taught weights

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(call build-dense-crf,$(BIN))
	$(BIN)/python -m pip install --disable-pip-version-check $(TORCH) -e '.[serve,train,dev]'
	$(BIN)/python -m compileall -q uvos_stream actors train # pip skips editable installs
	touch $@

demo: install
	$(BIN)/uvos segment uvos_stream/sample/cockatoo.mp4 --out out/masks --overwrite
	$(BIN)/uvos export out/masks --format overlay --to out/overlay --overwrite
	@echo "Watch out/overlay/cockatoo.mp4. The mask table is in out/masks."

test: install
	$(BIN)/python -m pytest $(WORKERS)

test-versions: test-lowest test-oldest-ray test-newest-ray

# TESTS, with each dependency at the lowest version that pyproject.toml allows. The cache is empty,
# so that those versions compile the CPU graphs.
test-lowest: $(LOWEST)/.installed
	rm -rf $(LOWEST)/cache
	HF_HOME="$${HF_HOME:-$${XDG_CACHE_HOME:-$$HOME/.cache}/huggingface}" \
		XDG_CACHE_HOME="$(abspath $(LOWEST))/cache" $(LOWEST)/bin/python -m pytest $(WORKERS) $(TESTS)

# The tests that start Ray, with another Ray version first on PYTHONPATH. Serve needs Ray 2.61.
test-oldest-ray: RAY := ray==2.55.0
test-oldest-ray: RAY_TESTS += --ignore=tests/actors/live
test-newest-ray: RAY := ray
test-oldest-ray test-newest-ray: install
	rm -rf build/$@
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target build/$@ $(RAY)
	PYTHONPATH="$(CURDIR)/build/$@" $(BIN)/python -m pytest $(RAY_TESTS)

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --disable-pip-version-check uv
	$(call build-dense-crf,$(LOWEST)/bin)
	$(LOWEST)/bin/uv pip compile pyproject.toml --extra serve --extra train \
		--resolution lowest-direct --python $(LOWEST) > $(LOWEST)/versions.txt
	$(LOWEST)/bin/uv pip install --python $(LOWEST) -r $(LOWEST)/versions.txt -e '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes pseudo-labels for DATA and FOOTAGE to DATA/taught. An interrupted run resumes.
taught: install
	$(BIN)/python -m pseudo_labels "$(DATA)" "$(FOOTAGE)"

# Trains every shipped model again, from the data sets in DATA. See docs/training.md.
weights: taught
	$(BIN)/python -c 'from uvos_stream.models.siglip_export import *; write_vocabulary()'
	$(BIN)/uvos train rgbl-draft --data "$(DATA)"
	$(BIN)/uvos train rgbl-things --data "$(DATA)"
	set -e; for name in carrier rgbl manet; do \
		$(BIN)/uvos train $$name --data "$(DATA)" --out runs/$$name; \
		cp runs/$$name/model.safetensors uvos_stream/weights/$$name.safetensors; \
	done

# Datumaro needs older library versions, so it has a separate environment.
.datumaro/bin/datum:
	$(PYTHON) -m venv .datumaro
	.datumaro/bin/python -m pip install --quiet --disable-pip-version-check datumaro

# External programs for the integration tests, which are skipped without them. Install Chromium
# and strace with the system's package manager.
tools: .tools/bin/minio .datumaro/bin/datum

.tools/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --override-channels \
		--channel conda-forge minio-server mediamtx prometheus
