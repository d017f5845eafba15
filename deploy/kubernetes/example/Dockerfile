# scripts/package wheel
# docker build -t fanfold-worker -f deploy/kubernetes/example/Dockerfile build/packages

ARG BASE_IMAGE=python:3.13-slim
FROM ${BASE_IMAGE}
RUN --mount=type=bind,target=/mnt pip install --no-cache-dir torch /mnt/fanfold-*.whl
# PyTorch looks up its user's name.
RUN useradd --uid 10001 --no-log-init worker
USER 10001
