# `serve`, the default, holds everything. `front` (gateway, scheduler and detok; no torch), `worker-cpu` and
# `worker-cuda` hold the services of compose and Kubernetes.
ARG PYTHON=python:3.12.11-slim-bookworm
# What `serve` runs on: cuda or cpu.
ARG DEVICE=cuda

FROM ${PYTHON} AS build
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/fourstroke/bin:$PATH
RUN python -m venv /opt/fourstroke && pip install "pip>=25.1"
WORKDIR /src
COPY pyproject.toml ./

FROM build AS wheel
COPY README.md LICENSE ./
COPY services services
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM build AS build-front
RUN pip install --group front
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl

# torch comes first, in a layer that survives changes to the code.
FROM build AS build-cpu
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl && pip uninstall -y triton

# This torch brings the CUDA libraries, and the container runtime brings the driver.
FROM build AS build-cuda
ARG TORCH_CUDA=
RUN pip install torch==2.13.0 ${TORCH_CUDA:+--index-url https://download.pytorch.org/whl/$TORCH_CUDA}
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl

FROM ${PYTHON} AS runtime
RUN useradd --uid 10001 --create-home fourstroke && install -d -o fourstroke /models /cache
ENV PATH=/opt/fourstroke/bin:$PATH HF_HOME=/models FOURSTROKE_CACHE_DIR=/cache TRITON_CACHE_DIR=/cache/triton
COPY --chmod=755 deploy/programs/pin_model.py /usr/local/bin/pin-model
CMD ["fourstroke", "--help"]

FROM runtime AS worker-cpu
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=build-cpu /opt/fourstroke /opt/fourstroke
USER 10001

# Triton compiles its launchers from C when it starts.
FROM runtime AS worker-cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/fourstroke /opt/fourstroke
# With the backend named, a missing card or an old driver stops the worker, which would else take the CPU.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility FOURSTROKE_ATTENTION_BACKEND=triton
USER 10001

FROM runtime AS front
COPY --from=build-front /opt/fourstroke /opt/fourstroke
USER 10001

# The user, the Hub's cache and the address are those of vllm/vllm-openai, so that its `docker run` lines carry over.
FROM worker-${DEVICE} AS serve
USER root
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
COPY --from=redis:8.2.11-bookworm /usr/local/bin/redis-server /usr/local/bin/redis-server
RUN redis-server --version
COPY --chmod=755 deploy/programs/serve_health.py /usr/local/bin/serve-health
ENV HF_HOME=/root/.cache/huggingface FOURSTROKE_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=6h CMD ["serve-health"]
# Process 1 would ignore a signal that comes before its handler is set, and has to reap a dead worker's ranks.
ENTRYPOINT ["tini", "-s", "--", "fourstroke", "serve"]
CMD []
