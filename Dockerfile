# Targets:
#   control      the operator and the router; no torch
#   runtime-cpu  workers without a GPU
#   runtime      workers with an NVIDIA GPU; it compiles DeepEP
#
# Baton's own wheel goes in last, so a change of source reinstalls no dependency.

# Debian or Ubuntu, with Python 3.11 or 3.12 and its venv module.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim-bookworm
# A `devel` image: FlashInfer compiles kernels with nvcc when it first needs them.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${BASE_IMAGE} AS venv
ENV PATH=/opt/baton/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/baton

FROM venv AS requirements
COPY pyproject.toml constraints.txt scripts/requirements.py /source/
RUN python /source/requirements.py /source /requirements

FROM venv AS wheel
COPY constraints.txt /source/
RUN pip install -c /source/constraints.txt hatchling
COPY pyproject.toml README.md /source/
COPY operator /source/operator
COPY runtime /source/runtime
RUN cd /source && hatchling build --target wheel --directory /wheel

FROM venv AS control-dependencies
COPY --from=requirements /requirements /requirements
RUN pip install -r /requirements/control.txt

FROM control-dependencies AS control
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 65532:65532
CMD ["baton", "operator"]

FROM control-dependencies AS runtime-cpu-dependencies
# Mooncake links these. A base that has them needs no package mirror.
RUN python -c "import ctypes; [ctypes.CDLL(f'lib{n}') for n in ('curl.so.4', 'ibverbs.so.1', 'numa.so.1')]" 2>/dev/null \
    || { apt-get update \
      && apt-get install -y --no-install-recommends ibverbs-providers libcurl4 libibverbs1 libnuma1 \
      && rm -rf /var/lib/apt/lists/*; }
# An index with torch's CPU build. Without one, pip takes the CUDA build, which works but is far larger.
ARG TORCH_INDEX_URL=""
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
      pip install --no-deps --index-url "$TORCH_INDEX_URL" -c /requirements/constraints.txt torch; \
    fi \
    && pip install -r /requirements/cpu.txt

FROM runtime-cpu-dependencies AS runtime-cpu
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 65532:65532
# That user has no passwd entry, and caches need a home and a name. The operator's pods set their own.
ENV HOME=/tmp USER=baton
CMD ["python", "-m", "baton_runtime", "worker", "--help"]

FROM ${CUDA_IMAGE} AS runtime-dependencies
# FlashInfer builds with g++ and ninja, and Triton with gcc and Python's headers. Mooncake links the rest.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates g++ ninja-build python3-dev python3-venv \
      ibverbs-providers libcurl4t64 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/baton/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# Kernels are compiled from the sources in the image and kept in the cache folder, never downloaded.
ENV CUDA_HOME=/usr/local/cuda FLASHINFER_NO_DOWNLOAD=1
# Where GKE mounts the driver. It leaves the linker's cache stale, and Triton then searches this path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64
COPY --from=requirements /requirements /requirements
RUN python3 -m venv /opt/baton && pip install -r /requirements/cuda.txt

FROM runtime-dependencies AS deepep
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends git libibverbs-dev
# DeepEP 1.2.1, of October 2025. layers/moe/dispatchers/deepep_limits.py has this version's limits.
ARG DEEPEP_COMMIT=73b6ea4a439ba03a695563f9fd242c8e4b02b37c
# Hopper and Blackwell.
ARG DEEPEP_ARCHITECTURES="9.0;10.0"
WORKDIR /deepep
RUN git init -q . && git fetch --depth=1 https://github.com/deepseek-ai/DeepEP.git "$DEEPEP_COMMIT" \
    && git checkout -q FETCH_HEAD
# Low-latency combine frees a stage of shared memory before its reads are fenced, which corrupts rows on Blackwell.
# A commit that this patch does not fit gets no mark, and Baton then keeps its batches small on that GPU.
RUN source=csrc/kernels/internode_ll.cu \
    && if [ -e $source ]; then \
      sed -i -z -E 's/if \(elect_one_sync\(\w*\)\)\s+mbarrier_arrive\(empty_barriers\[stage_idx\]\);/asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); &/g' $source; \
    fi \
    && if ! git diff --quiet; then printf '\nCOMBINE_IS_FENCED = True\n' >> deep_ep/__init__.py; fi
# It must link the NVSHMEM that torch loads. Finding none, it would quietly build without RDMA and low latency.
# NVSHMEM's headers include CCCL's, which CUDA 13 keeps where g++ does not look.
RUN python -c "import nvidia.nvshmem" \
    && CPATH=$CUDA_HOME/include/cccl TORCH_CUDA_ARCH_LIST="$DEEPEP_ARCHITECTURES" \
      pip wheel --no-build-isolation --no-deps --wheel-dir /deepep-wheel .

FROM runtime-dependencies AS runtime
COPY --from=deepep /deepep-wheel /deepep-wheel
RUN pip install --no-deps /deepep-wheel/*.whl
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 65532:65532
# That user has no passwd entry, and caches need a home and a name. The operator's pods set their own.
ENV HOME=/tmp USER=baton
CMD ["python", "-m", "baton_runtime", "worker", "--help"]
