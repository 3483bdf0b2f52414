# Build from the repository's root: docker build -f docker/Dockerfile --target api .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /source

FROM ${PYTHON_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 KILN_DATA_DIR=/var/lib/kiln KILN_CACHE_DIR=/var/cache/kiln
# A named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 kiln \
    && install -d -o kiln -g kiln /var/lib/kiln /var/lib/kiln/blobs /var/cache/kiln
COPY pyproject.toml constraints.txt /install/
COPY --from=wheel /dist /install/
WORKDIR /var/lib/kiln

# Without TVM, onnx or ONNX Runtime. pip reads dependency groups from 25.1 on.
FROM base AS api
RUN pip install 'pip>=25.1' \
    && pip install --constraint /install/constraints.txt --group /install/pyproject.toml:api \
    && pip install --no-deps /install/*.whl
USER 10001
EXPOSE 8000
CMD ["kiln", "api", "--host", "0.0.0.0"]

# ONNX Runtime's StringNormalizer, which scikit-learn's text pipelines use, needs this locale.
FROM base AS compiler
RUN apt-get update \
    && apt-get install --yes --no-install-recommends locales \
    && localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8 \
    && rm -rf /var/lib/apt/lists/*

# Wine checks artifacts for Windows.
FROM compiler AS worker
RUN if [ "$(uname -m)" = x86_64 ]; then apt-get update \
    && apt-get install --yes --no-install-recommends wine wine64 \
    && rm -rf /var/lib/apt/lists/*; fi
RUN pip install --constraint /install/constraints.txt /install/*.whl
USER 10001
CMD ["kiln", "worker"]

# The `cuda` extra holds NVIDIA's nvcc, which needs g++. The container runtime lends the host's driver.
FROM compiler AS gpu-worker
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# ONNX Runtime's two builds write the same folder, so the CPU's goes before the GPU's comes, at the same pin.
RUN pip install --constraint /install/constraints.txt "$(echo /install/*.whl)[cuda]" \
    && pip uninstall --yes onnxruntime \
    && pip install --constraint /install/constraints.txt \
        "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' /install/constraints.txt)"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["kiln", "worker"]
