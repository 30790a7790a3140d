# GLM-5.2 in FP8 on one node with eight GPUs. docs/deploying.md says what to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
  - scheduler.yaml
  - detok.yaml
  - worker.yaml
  - model-files.yaml
  - redis.yaml
  - response-redis.yaml
  - network-policy.yaml
labels:
  - pairs: { app.kubernetes.io/name: fourstroke }
    includeSelectors: true
configMapGenerator:
  # Two maps, so that changing the first restarts no worker.
  - name: fourstroke-front
    literals:
      - FOURSTROKE_MODEL=zai-org/GLM-5.2-FP8
      - FOURSTROKE_LOG_FORMAT=json
      - FOURSTROKE_SCHEDULER_ADDRESS=fourstroke-scheduler:8101
      - FOURSTROKE_WORKER_ADDRESS=fourstroke-worker:8102
      - FOURSTROKE_DETOK_ADDRESS=fourstroke-detok:8103
      - FOURSTROKE_SHUTDOWN_TIMEOUT=120
      - HF_HUB_OFFLINE=1 # the model's files come from fourstroke-model-files
  - name: fourstroke-worker
    literals:
      - FOURSTROKE_MODEL=zai-org/GLM-5.2-FP8
      - FOURSTROKE_LOG_FORMAT=json
      - FOURSTROKE_TENSOR_PARALLEL_SIZE=8
      - FOURSTROKE_KV_CACHE_DTYPE=fp8
      - FOURSTROKE_SPECULATIVE_CONFIG={"method":"mtp","num_speculative_tokens":5}
      - FOURSTROKE_KV_OFFLOADING_SIZE=512
      - FOURSTROKE_KV_OFFLOADING_PATH=/host-tier
      - FOURSTROKE_CACHE_DIR=/models/fourstroke
      - TRITON_CACHE_DIR=/models/triton
