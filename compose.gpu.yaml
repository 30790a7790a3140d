# GLM-5.2 in FP8 on eight NVIDIA GPUs:
#   COMPOSE_FILE=compose.yaml:compose.gpu.yaml docker compose up
x-model: &model
  FOURSTROKE_MODEL: ${FOURSTROKE_MODEL:-zai-org/GLM-5.2-FP8}

services:
  gateway:
    environment: *model
  detok:
    environment: *model
  worker:
    image: fourstroke-worker-cuda # not the CPU image's name, or that one would be reused
    pull_policy: build
    build: { target: worker-cuda }
    environment:
      <<: *model
      FOURSTROKE_TENSOR_PARALLEL_SIZE: ${FOURSTROKE_TENSOR_PARALLEL_SIZE:-8}
      FOURSTROKE_KV_CACHE_DTYPE: ${FOURSTROKE_KV_CACHE_DTYPE:-fp8}
      FOURSTROKE_KV_OFFLOADING_SIZE: ${FOURSTROKE_KV_OFFLOADING_SIZE:-512}
      # Set it empty for no speculation.
      FOURSTROKE_SPECULATIVE_CONFIG: '${FOURSTROKE_SPECULATIVE_CONFIG-{"method":"mtp","num_speculative_tokens":5}}'
    shm_size: 16gb # NCCL
    ulimits: { memlock: -1 }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
