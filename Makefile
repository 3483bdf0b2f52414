PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Or else importing ONNX Runtime starts an uploader.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: test test-slow test-kernels test-gpu require-gpu conformance fuzz demo lint test-install test-libraries test-windows test-faults chaos benchmark benchmark-decoders benchmark-trees benchmark-precision benchmark-compile benchmark-shapes benchmark-scaling benchmark-service benchmark-large benchmark-gpu-build benchmark-gpu-race models constraints

test: $(VENV)/.extra-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# The browser, whole deployments, the docs' examples and a slice of the fuzzer.
test-slow: $(VENV)/.extra-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'slow and not faults and not windows' $(ARGS)

# Every node case of the onnx package that Kiln compiles, more generated graphs, and each backend's schedules.
test-kernels: $(VENV)/.extra-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m kernels $(ARGS)

# The kernel tests, the node cases and a slice of the fuzzer, on this host's GPU.
# One test at a time, because processes that open CUDA contexts together stall each other.
test-gpu: require-gpu $(VENV)/.extra-dev $(VENV)/.extra-cuda
	$(BIN)/python -m pytest -m gpu $(ARGS)

require-gpu: | $(BIN)/pip
	@$(BIN)/python -P kiln/target/gpu.py >/dev/null 2>&1 || { echo "make test-gpu needs an NVIDIA GPU with a working \
	driver, and found none. Without one, make test test-kernels runs these tests on the emulator." >&2; exit 1; }

# For conformance and fuzz. TARGET=cuda takes this host's GPU, which needs nvcc, or else the emulator.
TARGET := cpu

# Compiles every node case of the onnx package. ARGS is a pattern that picks cases by name.
conformance: $(VENV)/.extra-dev
	$(BIN)/python -m tests.conformance --target $(TARGET) $(ARGS)

# 10,000 random graphs beside ONNX Runtime, in about half an hour. ARGS takes --graphs, --start and --seeds.
fuzz: $(VENV)/.extra-dev
	$(BIN)/python -m tests.fuzz --target $(TARGET) $(ARGS)

demo: $(VENV)/.extra-demo
	$(BIN)/python -m examples.demo

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the wheel, and the last commit by git URL, into fresh environments.
test-install: $(VENV)/.extra-dev
	$(BIN)/python -m pytest -m install $(ARGS)

# Runs Optimum, sentence-transformers, fastembed, Piper and GenAI on compiled folders. Downloads their models.
# GenAI's builder needs a newer transformers than Optimum allows, so it runs in the main environment.
test-libraries: $(VENV)/.extra-dev $(VENV)/.extra-benchmark
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-libraries
	$(BIN)/uv pip install --quiet --python $(VENV)-libraries/bin/python --editable '.[hub]' --group libraries
	GENAI_FOLDER="$$($(BIN)/python -c 'from benchmarks.language_models import build_original; print(build_original())')" \
		$(VENV)-libraries/bin/python -m pytest --noconftest -m libraries tests/libraries $(ARGS)

# Runs artifacts in ONNX Runtime's Windows build, under Wine. The hook's test also needs micromamba.
test-windows: $(VENV)/.extra-dev
	$(BIN)/python -m pytest -m '' tests/windows $(ARGS)

test-faults: $(VENV)/.extra-dev
	$(BIN)/python -m pytest -m faults $(ARGS)

# 1,000 jobs under random faults, over three set-ups. ARGS takes --jobs, --seed and --setup.
chaos: $(VENV)/.extra-dev
	$(BIN)/python -m tests.faults.chaos $(ARGS)

# OpenVINO goes in without its dependencies, which leaves out its telemetry.
benchmark: $(VENV)/.extra-benchmark
	$(BIN)/python -m pip install --quiet --no-deps 'openvino>=2026'
	$(BIN)/python -m benchmarks $(ARGS)

# AVX2=1 hides newer extensions from the rivals too.
benchmark-precision: $(VENV)/.extra-benchmark
	$(BIN)/python -m pip install --quiet --no-deps 'openvino>=2026'
	$(BIN)/python -m $(if $(AVX2),benchmarks.avx2_only) benchmarks.precision $(ARGS)

benchmark-decoders: $(VENV)/.extra-benchmark
	$(BIN)/python -m $(if $(AVX2),benchmarks.avx2_only) benchmarks.decoders $(ARGS)

benchmark-shapes benchmark-scaling: benchmark-%: $(VENV)/.extra-benchmark
	$(BIN)/python -m benchmarks.$* $(ARGS)

# Trains its models with LightGBM, XGBoost and scikit-learn. ARGS takes their names, --target and --pairs.
benchmark-trees: $(VENV)/.extra-trees
	$(BIN)/python -m benchmarks.trees $(ARGS)

# ARGS must name the commit to compare with: --against COMMIT.
benchmark-compile: $(VENV)/.extra-benchmark
	$(BIN)/python -m benchmarks.compile_time $(ARGS)

# Turnaround, cache hits, status polls and a 2 GB upload, on a private service. Needs 3 GB of free disk.
benchmark-service: $(VENV)/.extra-dev
	$(BIN)/python -m benchmarks.service_load $(ARGS)

# The memory and time of compiling a 4 GB decoder, on a private service. Needs 27 GB of free disk.
benchmark-large: $(VENV)/.extra-dev
	$(BIN)/python -m benchmarks.large $(ARGS)

# Needs nvcc and no GPU. Writes build/gpu and build/gpu.tar.xz. Only exporting the zoo needs PyTorch.
benchmark-gpu-build: $(VENV)/.extra-benchmark $(VENV)/.extra-cuda
	$(BIN)/python -m benchmarks.gpu.build $(ARGS)

# Installs nothing: PYTHON is the GPU host's own, with onnxruntime-gpu, onnx, numpy and PyTorch.
BUNDLE ?= build/gpu.tar.xz
benchmark-gpu-race:
	$(PYTHON) -m benchmarks.gpu.race $(BUNDLE) $(ARGS)

# Downloads a quantised MiniLM and a Piper voice, and checks that they verify with no kernel blamed.
models: $(VENV)/.extra-demo
	$(BIN)/python -m benchmarks.rounding $(ARGS)

# Keeps the pins that pyproject.toml still allows. ARGS=--upgrade renews them all.
constraints: $(VENV)/.extra-dev
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --extra demo --extra cuda --python $(BIN)/python \
		--no-annotate --custom-compile-command "make constraints" --output-file constraints.txt $(ARGS)

$(VENV)/.extra-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Kiln needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
