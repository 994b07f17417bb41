# `make serve` and `make test` need only Python 3.11 or later. Options go in ARGS: make serve ARGS="--port 9000"

PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/.installed

# Only the modules that are imported get compiled, and only once, though the tests start hundreds of processes.
INSTALL := install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs proto serve env test test-all test-browser fuzz-ir fuzz-tensors test-clients test-fleet test-torch test-torch-sample test-intel bench bench-breadth bench-text bench-gpu bench-fleet bench-serve bench-streams bench-torch bench-triage soak record-release lint format constraints constraints-ray clean

serve: $(ENV)
	$(BIN)/twinfer serve --examples $(ARGS)

env: $(ENV)

$(ENV): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "twinfer needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) --compile --constraint constraints.txt --editable '.[dev]'
	touch $@

test: $(ENV)
	$(BIN)/pytest -n 2 -m "not sweep" $(ARGS)

test-all: $(ENV)
	$(BIN)/pytest -n 2 $(ARGS)

# The console's tests upload ONNX models, and that extra stays out of .venv.
.venv-browser/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --constraint constraints.txt --editable '.[dev,onnx]'
	touch $@

# Needs chromium on PATH.
test-browser: .venv-browser/.installed
	.venv-browser/bin/pytest tests/browser $(ARGS)

fuzz-ir: $(ENV)
	$(BIN)/pip $(INSTALL) atheris
	$(BIN)/python tests/fuzz/fuzz_ir.py build/fuzz-ir -max_total_time=600 -max_len=65536 -timeout=30 -artifact_prefix=build/ $(ARGS)

fuzz-tensors: $(ENV)
	$(BIN)/pip $(INSTALL) atheris
	$(BIN)/python tests/fuzz/fuzz_tensors.py build/fuzz-tensors -max_total_time=600 -max_len=2048 -timeout=30 -artifact_prefix=build/ $(ARGS)

# Stock clients and peer servers pin other versions than ours, so each set has an environment of its own.
.venv-clients/.installed: tests/clients/requirements.txt
.venv-mlserver/.installed: bench/serve_requirements.txt
.venv-clients/.installed .venv-mlserver/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --requirement $<
	touch $@

# kserve's and Triton's gRPC messages have the same names, so one process cannot import both.
test-clients: CLIENTS = SERVER_UNDER_TEST=$(CURDIR)/$(BIN)/twinfer .venv-clients/bin/pytest --confcutdir tests/clients
test-clients: $(ENV) .venv-clients/.installed
	$(CLIENTS) tests/clients --ignore tests/clients/test_triton_grpc.py $(ARGS)
	$(CLIENTS) tests/clients/test_triton_grpc.py $(ARGS)

.venv-bench/.installed: pyproject.toml constraints.txt bench/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --requirement bench/requirements.txt --editable . \
		$$(grep -iE '^(llvmlite|numba)==' constraints.txt)
	touch $@

bench: .venv-bench/.installed
	.venv-bench/bin/python bench/cpu.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-breadth)

bench-breadth: .venv-bench/.installed
	.venv-bench/bin/python bench/breadth.py $(ARGS)
	$(if $(ARGS),,.venv-bench/bin/python bench/selection_ops.py)

# The exporter's torchvision does not import beside a CPU build of PyTorch, and nothing here needs it or telemetry.
.venv-text/.installed: bench/text_requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --requirement $<
	$(@D)/bin/pip uninstall --quiet --yes openvino-telemetry torchvision timm
	touch $@

SMOLLM2 := --model HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past
build/text/smollm2: EXPORT = $(SMOLLM2)
build/text/smollm2_int4: EXPORT = $(SMOLLM2) --weight-format int4 --group-size 64
build/text/whisper: EXPORT = --model openai/whisper-tiny --task automatic-speech-recognition-with-past
build/text/flan_t5: EXPORT = --model google/flan-t5-small --task text2text-generation-with-past
build/text/%: | .venv-text/.installed
	HF_HUB_DISABLE_TELEMETRY=1 .venv-text/bin/optimum-cli export openvino $(EXPORT) $@.partial
	mv $@.partial $@

bench-text: $(addprefix build/text/,smollm2 smollm2_int4 whisper flan_t5) | $(ENV)
	$(BIN)/python bench/text.py $^ --peer .venv-text/bin/python $(ARGS)

# It fetches nothing, so PYTHON must already have twinfer, OpenVINO, transformers and a PyTorch built for CUDA.
bench-gpu:
	$(PYTHON) bench/gpu.py $(or $(MODELS),build/bench) $(ARGS)

# Ray is heavy, so it stays out of .venv. The second environment is a node's other OpenVINO release.
.venv-fleet/.installed: REQUIRED = --constraint constraints.txt --constraint constraints-ray.txt --editable '.[openvino,ray]' httpx pytest
.venv-fleet/.installed: constraints.txt constraints-ray.txt
.venv-ov2024/.installed: REQUIRED = --editable . openvino==2024.6.0
.venv-fleet/.installed .venv-ov2024/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) $(REQUIRED)
	touch $@

test-fleet: .venv-fleet/.installed .venv-ov2024/.installed
	tests/fleet/isolated.sh .venv-fleet/bin/pytest tests/fleet $(ARGS)

# PyTorch is heavy too.
.venv-torch/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --constraint constraints.txt \
		--editable '.[openvino,torch]' httpx onnx onnxruntime pytest pytest-xdist torch==2.13.0
	touch $@

test-torch-sample: .venv-torch/.installed
	.venv-torch/bin/pytest -n 2 -m "not sweep" tests/torch $(ARGS)

# Every sample of PyTorch's op_db takes long. For a few of each entry: make test-torch SWEEP_ARGS="--samples 3"
test-torch: test-torch-sample
	.venv-torch/bin/pytest -m sweep tests/torch
	rm -f build/op_db.jsonl
	.venv-torch/bin/python tests/torch/sweep.py build/op_db.jsonl $(SWEEP_ARGS)

bench-torch: .venv-bench/.installed
	.venv-bench/bin/python bench/pytorch_models.py $(ARGS)

# Intel's CPU runtime names a library that is not where pip puts it, so it is announced afresh.
.venv-intel/.installed: tests/intel/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --requirement $<
	mkdir -p $(@D)/vendors
	echo $(CURDIR)/$(@D)/lib/libintelocl.so > $(@D)/vendors/intel-cpu.icd
	touch $@

build/bench/%/model.flops: | .venv-bench/.installed
	.venv-bench/bin/python bench/export_openvino.py build/bench $*

# Needs ocloc on PATH, from Debian 12's or Ubuntu's intel-opencl-icd. It needs no GPU.
test-intel: $(ENV) .venv-intel/.installed build/bench/resnet50/model.flops build/bench/minilm/model.flops
	OCL_ICD_VENDORS=$(CURDIR)/.venv-intel/vendors $(BIN)/pytest -n auto tests/intel $(ARGS)

bench-fleet: .venv-fleet/.installed
	PYTHONPATH=tests/support tests/fleet/isolated.sh .venv-fleet/bin/python bench/fleet.py $(ARGS)

bench-serve: $(ENV) .venv-clients/.installed .venv-mlserver/.installed bench-streams
	PYTHONPATH=tests/support $(BIN)/python bench/serve.py $(ARGS)

bench-streams: $(ENV) $(foreach name,resnet50 mobilenetv3 minilm,build/bench/$(name)/model.flops)
	$(BIN)/python bench/streams.py build/bench $(STREAMS_ARGS)

bench-triage: $(ENV)
	PYTHONPATH=tests/support:tests/support/planted:tests/support/fickle $(BIN)/python bench/triage.py $(ARGS)

soak: $(ENV)
	PYTHONPATH=tests/support $(BIN)/python bench/soak.py $(ARGS)

record-release: $(ENV)
	PYTHONPATH=tests/support $(BIN)/python tests/released/record.py

lint: $(ENV)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(ENV)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Pins what .venv holds. Upgrade a package there first to move its pin.
constraints:
	$(BIN)/pip list --format freeze --exclude twinfer --exclude pip --exclude setuptools > constraints.txt

# Pins what .venv-fleet holds beyond that, which is Ray and its dependencies.
constraints-ray:
	.venv-fleet/bin/pip list --format freeze --exclude twinfer --exclude pip --exclude setuptools \
		$$(sed -n 's/^\([^#]*\)==.*/--exclude \1/p' constraints.txt) > constraints-ray.txt

clean:
	rm -rf build dist .venv .venv-* src/*.egg-info

# Writes the op support table from the registry.
docs: $(ENV)
	$(BIN)/python docs/make_ops_table.py

# Compiles the gRPC protocol's descriptors, which the server loads.
proto: $(ENV)
	$(BIN)/python -m grpc_tools.protoc -I service/grpc --descriptor_set_out=service/grpc/descriptors.binpb inference.proto health.proto
