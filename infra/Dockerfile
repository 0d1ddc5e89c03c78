# From the repository's root:
#   docker build -f infra/Dockerfile -t uvos-stream:cpu .
#   docker build -f infra/Dockerfile --build-arg DEVICE=gpu -t uvos-stream:gpu .
# All nodes of a cluster need the same Python and Ray versions, so both images share this file.
ARG DEVICE=cpu

FROM python:3.14-slim-bookworm AS system
# KubeRay's probes run wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 uvos
ENV PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0
# If this file exists, Ray does not probe cloud metadata addresses.
RUN echo '{}' > /home/uvos/ray_bootstrap_config.yaml

FROM python:3.14-bookworm AS wheels
COPY . /source
# pydensecrf2 pins a Cython version whose output does not compile on this Python version.
RUN pip install --no-cache-dir "cython>=3.1" "setuptools>=77" \
    && CYTHON_FORCE_REGEN=1 pip wheel --no-deps --no-build-isolation --wheel-dir /wheels \
        /source pydensecrf2==1.1

FROM system AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch==2.16.0 torchvision==0.29.2

# The torch wheels include CUDA. The host supplies the driver.
FROM system AS gpu
RUN pip install torch==2.16.0 torchvision==0.29.2
# GKE mounts the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

FROM ${DEVICE}
RUN --mount=from=wheels,source=/wheels,target=/wheels \
    pip install ray==2.61.0 /wheels/pydensecrf2-*.whl "$(echo /wheels/uvos_stream-*.whl)[serve,train]"
USER 1000
WORKDIR /home/uvos
COPY configs configs
# Include the models for hints and text prompts, so that nodes download nothing at run time.
RUN uvos models download --all
# A new volume inherits its owner from its mount point.
RUN mkdir -p /home/uvos/.cache/uvos-stream/spool
CMD ["uvos", "--help"]
