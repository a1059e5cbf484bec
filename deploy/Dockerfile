# NVIDIA's PyTorch image, with NCCL sending through uccl-py. From the root of a clone:
#
#     docker build -f deploy/Dockerfile -t uccl-py .
ARG BASE=nvcr.io/nvidia/pytorch:25.12-py3

FROM ${BASE} AS build
# hadolint ignore=DL3008
RUN test -e /usr/include/infiniband/verbs.h \
    || (apt-get update && apt-get install -y --no-install-recommends libibverbs-dev \
    && rm -rf /var/lib/apt/lists/*)
COPY . /source
# The image's constraints are for what it runs, and may hold Cython back.
RUN PIP_CONSTRAINT='' python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels \
    --config-settings=setup-args=-Dverbs=enabled /source

FROM ${BASE}
RUN --mount=from=build,source=/wheels,target=/wheels \
    python -m pip install --no-cache-dir /wheels/*.whl \
    && ln -s "$(python -c 'import uccl_py; print(uccl_py.__path__[0])')" /opt/uccl-py \
    && test -e /opt/uccl-py/libnccl-net-ucclpy.so
COPY examples /opt/uccl-py-examples

# What `uccl-bench env` prints. To go back to NCCL's own transport, set NCCL_NET=IB and
# NCCL_NET_PLUGIN=none.
ENV NCCL_NET_PLUGIN=/opt/uccl-py/libnccl-net-ucclpy.so \
    NCCL_NET=UCCLpy \
    NCCL_NET_PLUGIN_REF_COUNT=1
