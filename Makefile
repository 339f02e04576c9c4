# Each target sets up the environment it needs. They need Python 3.11 and make. `test` needs strace too, and those
# with an S3 server need micromamba, or WEED=/path/to/weed.
PYTHON ?= python3
VENV := .venv
TFF_VENV := .venv-tff
CLUSTER_VENV := .venv-cluster
FLOWER_VENV := .venv-flower
JSON_VENV := .venv-turbo-broccoli
LOADERS_VENV := .venv-loaders
SEAWEEDFS := $(CURDIR)/.venv-seaweedfs
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python
PYTEST_FLAGS ?=
FUZZ_SECONDS ?= 600
TABLE_MEBIBYTES ?= 2048
DIFFERENTIAL_FROM ?= 0
DIFFERENTIAL_TO ?= 3000

export TF_CPP_MIN_LOG_LEVEL ?= 2
export WEED ?= $(SEAWEEDFS)/bin/weed

BENCHMARKS := bench-core bench-large bench-replay bench-federated bench-flower bench-store bench-published bench-json \
	bench-tables

.PHONY: demo demo-resume demo-federated demo-tff demo-cluster
.PHONY: test test-tff test-oldest test-cluster test-large test-loaders test-flower test-service test-tfds test-turbo-broccoli
.PHONY: lint fuzz differential pictures bench $(BENCHMARKS) clean

demo: $(VENV)/ready
	$(VENV)/bin/python examples/demo.py

demo-resume: $(VENV)/ready
	$(VENV)/bin/python examples/resume_demo.py

demo-federated: $(VENV)/ready
	$(VENV)/bin/python examples/federated_demo.py

demo-tff: $(TFF_VENV)/ready
	$(TFF_VENV)/bin/python examples/tff_demo.py

demo-cluster: $(CLUSTER_VENV)/ready $(WEED)
	$(CLUSTER_VENV)/bin/python -m examples.cluster_demo

# oneDNN's graph rewrites take a third of the time of a small pipeline. The other targets keep TensorFlow's default.
test: export TF_ENABLE_ONEDNN_OPTS ?= 0
test: $(VENV)/ready
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal --ignore tests/tff $(PYTEST_FLAGS)

# TensorFlow Federated pins TensorFlow 2.14, so this is also the run on the oldest version of each dependency. It leaves
# out what is about something else: SQLite's locks, worker processes, damage and faults, statistics and the docs.
SAME_ON_EVERY_VERSION := blobs/test_damage.py blobs/test_zip.py docs/test_pages.py fuzz \
	pickling/test_pickling.py::EnginesTest published/test_faults.py published/test_rivals.py \
	replay/test_statistics.py store/test_building.py store/test_durability.py store/test_interruptions.py \
	store/test_safety.py store/test_state_machine.py store/test_syncs.py
# These take the pipelines of a test that stays through more ways, or more pipelines through the same ones.
REPEATS := blobs/test_round_trip.py::RoundTripTest::test_same_pipeline blobs/test_round_trip.py::RoundTripTest::test_survives \
	realistic rows/test_mmap.py::SameDatasetTest::test_pipeline_with_every_tensor \
	$(foreach part,1 2 3 4 5 6 7,replay/test_frozen_seeds.py::FrozenSeedsTest::test_blobs$(part))
# The tokenizers need Keras 3, and Hugging Face's `datasets` needs a newer pyarrow.
OLDEST_PYTEST := $(TFF_VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal --ignore tests/text \
	--ignore tests/tables/test_libraries.py
test-tff: $(TFF_VENV)/ready
	$(OLDEST_PYTEST) $(addprefix --deselect tests/,$(SAME_ON_EVERY_VERSION) $(REPEATS)) $(PYTEST_FLAGS)

# Nothing left out but the docs. Run it before a release, and after lowering a floor.
test-oldest: $(TFF_VENV)/ready
	$(OLDEST_PYTEST) --ignore tests/docs/test_pages.py $(PYTEST_FLAGS)

test-cluster: $(CLUSTER_VENV)/ready $(WEED)
	$(CLUSTER_VENV)/bin/python -m tests.cluster.run $(PYTEST_FLAGS)

test-large: $(VENV)/ready
	$(VENV)/bin/python -m tests.integration.check_larger_than_memory

test-loaders: $(LOADERS_VENV)/ready
	$(LOADERS_VENV)/bin/python -m tests.integration.check_loaders
	$(LOADERS_VENV)/bin/python -m tests.pages docs/recipes.md 'make test-loaders'

test-flower: $(FLOWER_VENV)/ready
	$(FLOWER_VENV)/bin/python examples/flower_demo.py
	FLWR_TELEMETRY_ENABLED=0 $(FLOWER_VENV)/bin/python -m tests.pages docs/recipes.md 'make test-flower'

# The tf.data service listens on every interface, so it runs in a network namespace with only loopback.
test-service: $(VENV)/ready
	$(VENV)/bin/python -m tests.integration.check_data_service

# TensorFlow Datasets looks for its own bucket, so it runs in such a namespace too.
test-tfds: $(VENV)/ready
	$(VENV)/bin/python -m tests.realistic.check_tfds

test-turbo-broccoli: $(JSON_VENV)/ready
	$(JSON_VENV)/bin/python -m tests.integration.check_turbo_broccoli

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

fuzz: $(VENV)/ready
	$(INSTALL) $(VENV) atheris
	for parser in archive rows notes manifest spec index root json; do \
		$(VENV)/bin/python -m tests.fuzz.run $$parser $(FUZZ_SECONDS) || exit 1; \
	done

differential: $(VENV)/ready
	$(VENV)/bin/python -m tests.differential.run $(DIFFERENTIAL_FROM) $(DIFFERENTIAL_TO)

pictures: $(VENV)/ready
	$(INSTALL) $(VENV) matplotlib
	$(VENV)/bin/python docs/pictures/draw.py

bench: $(BENCHMARKS)

bench-core: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks.blob_speed

bench-large: $(LOADERS_VENV)/ready
	$(LOADERS_VENV)/bin/python -m benchmarks.large_speed

bench-replay: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks.replay_speed

bench-federated: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks.federated_speed

bench-flower: $(FLOWER_VENV)/ready
	$(FLOWER_VENV)/bin/python -m benchmarks.flower_datasets

bench-store: $(TFF_VENV)/ready
	$(TFF_VENV)/bin/python -m benchmarks.store_speed

bench-published: $(CLUSTER_VENV)/ready $(WEED)
	$(CLUSTER_VENV)/bin/python -m benchmarks.published_speed

bench-json: $(JSON_VENV)/ready
	$(JSON_VENV)/bin/python -m benchmarks.json_speed

bench-tables: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks.table_speed $(TABLE_MEBIBYTES)

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/ready: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) $(VENV) --editable '.[federated,test,test-tables,test-text,test-tfds,lint]'
	touch $@

$(TFF_VENV)/ready: pyproject.toml floors.txt tff-overrides.txt | $(VENV)/bin/uv
	$(PYTHON) -m venv --without-pip $(TFF_VENV)
	$(INSTALL) $(TFF_VENV) --constraint floors.txt --override tff-overrides.txt --editable '.[tff,test]'
	touch $@

$(CLUSTER_VENV)/ready: pyproject.toml | $(VENV)/bin/uv
	$(PYTHON) -m venv --without-pip $(CLUSTER_VENV)
	$(INSTALL) $(CLUSTER_VENV) --editable '.[s3,beam,test]'
	touch $@

$(SEAWEEDFS)/bin/weed:
	micromamba create --quiet --yes --prefix $(SEAWEEDFS) --channel conda-forge seaweedfs

# Without Flower's `simulation` extra, so without Ray.
$(FLOWER_VENV)/ready: pyproject.toml | $(VENV)/bin/uv
	$(PYTHON) -m venv --without-pip $(FLOWER_VENV)
	$(INSTALL) $(FLOWER_VENV) --editable . flwr==1.42.0 flwr-datasets==0.6.1 psutil scikit-learn
	touch $@

# turbo-broccoli imports pkg_resources and networkx without declaring them.
$(JSON_VENV)/ready: pyproject.toml | $(VENV)/bin/uv
	$(PYTHON) -m venv --without-pip $(JSON_VENV)
	$(INSTALL) $(JSON_VENV) --editable . turbo-broccoli==4.12.2 'setuptools<81' networkx joblib safetensors==0.7.0
	touch $@

# PyTorch comes through pip, whose configuration can choose a build without CUDA.
$(LOADERS_VENV)/ready: pyproject.toml | $(VENV)/bin/uv
	$(PYTHON) -m venv $(LOADERS_VENV)
	$(LOADERS_VENV)/bin/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	$(INSTALL) $(LOADERS_VENV) --editable . array-record grain jax psutil
	touch $@
