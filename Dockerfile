# docker build -t fanfold .
# docker build -t fanfold:cuda --target cuda .

# Debian 12, for building and for running.
ARG BASE_IMAGE=debian:12-slim
# Only the toolkit in /usr/local/cuda-CUDA_VERSION is taken from this one.
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04

FROM ${BASE_IMAGE} AS build
WORKDIR /src
# The toolchain has a layer of its own, which a change to the sources keeps.
COPY scripts/lib/common.sh scripts/lib/
RUN bash -c 'source scripts/lib/common.sh && install_packages "${build_packages[@]}" "${deb_tools[@]}"'
COPY . .
RUN scripts/build && scripts/package deb

FROM ${BASE_IMAGE} AS install
# Copied, because Buildah keeps a layer when only the stage that it mounts has changed.
COPY --from=build /src/build/packages/ /mnt/
RUN apt-get -qq update && \
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends /mnt/fanfold_*.deb && \
    apt-get clean && \
    rm -rf /mnt/* /var/lib/apt/lists/* /usr/share/info/* /usr/share/locale/* /usr/share/man/* && \
    find /usr/share/doc -type f ! -name copyright -delete && \
    groupadd --gid 10001 fanfold && \
    useradd --uid 10001 --gid fanfold --no-log-init --home-dir /var/lib/fanfold \
            --shell /usr/sbin/nologin fanfold && \
    install -d -o fanfold -g fanfold -m 700 /var/lib/fanfold /var/cache/fanfold && \
    install -d -o fanfold -g fanfold -m 750 /run/fanfold

# One layer, so that what was removed from the base is not shipped beneath it.
FROM scratch AS server
COPY --from=install / /
LABEL org.opencontainers.image.title=Fanfold org.opencontainers.image.licenses=Apache-2.0
# The server will not start on this address until it is given TLS or --insecure. The health check
# goes through the socket, and so needs no certificate.
ENV FANFOLD_LISTEN=0.0.0.0:50051,unix:/run/fanfold/fanfold.sock \
    FANFOLD_METRICS_LISTEN=0.0.0.0:9464 \
    FANFOLD_TARGET=unix:/run/fanfold/fanfold.sock \
    XDG_CACHE_HOME=/var/cache \
    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
# A number, since Kubernetes cannot tell from a name that it is not root's.
USER 10001:10001
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["fanfold", "health", "--timeout", "3s"]
ENTRYPOINT ["fanfold-server"]

FROM ${CUDA_IMAGE} AS cuda-toolkit

# Adds the CUDA module to the CPU build, and gathers the libraries that it loads.
FROM build AS cuda-build
ARG CUDA_VERSION=13.0
RUN --mount=type=bind,from=cuda-toolkit,source=/usr/local/cuda-${CUDA_VERSION},target=/usr/local/cuda \
    scripts/build release fanfold_cuda && \
    cmake --install build --component cuda --prefix /cuda --strip && \
    cp -P /usr/local/cuda/lib64/libcublas.so.* /usr/local/cuda/lib64/libcublasLt.so.* \
          /usr/local/cuda/lib64/libnvrtc.so.* /usr/local/cuda/lib64/libnvrtc-builtins.so.* /cuda/lib/

FROM server AS cuda
COPY --from=cuda-build /cuda/lib/ /usr/lib/
# NVIDIA's container runtime mounts the host's driver. Without a card, the start fails. GKE mounts
# the driver under /usr/local/nvidia, where the loader does not look by itself.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility FANFOLD_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# The compose stack's example worker. It needs nothing from the stages above.
FROM ${BASE_IMAGE} AS worker
RUN apt-get -qq update && \
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        ca-certificates dataset-fashion-mnist python3-venv && \
    rm -rf /var/lib/apt/lists/*
COPY proto/fanfold /src/proto/fanfold
COPY client/python /src/client/python
RUN python3 -m venv /opt/worker && /opt/worker/bin/pip install --no-cache-dir /src/client/python
COPY deploy/train/worker.py /opt/worker/
ENV OPENBLAS_NUM_THREADS=1
USER 65534:65534
ENTRYPOINT ["/opt/worker/bin/python", "/opt/worker/worker.py"]

# Last, so that it is the default.
FROM server AS cpu
