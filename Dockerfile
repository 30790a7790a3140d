# Three images: `front` (gateway, scheduler and detok; no torch), `worker-cpu` and `worker-cuda`.
ARG PYTHON=python:3.12.11-slim-bookworm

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
