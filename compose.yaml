# `docker compose up` serves the demo model on a CPU. docs/deploying.md has the rest.
# Any FOURSTROKE_* variable in a file named .env reaches all four services.
name: fourstroke

x-password: &password
  REDIS_PASSWORD: # only `secrets` reads it, but a change has to restart all who use the password

x-environment: &environment
  <<: *password
  HF_TOKEN: ${HF_TOKEN:-}
  # With no value here, a variable is passed on only if it is set. An empty secret would be refused.
  FOURSTROKE_MODEL:
  FOURSTROKE_REVISION:
  FOURSTROKE_OTLP_TRACES_ENDPOINT:
  OTEL_EXPORTER_OTLP_TRACES_PROTOCOL:
  OTEL_EXPORTER_OTLP_TRACES_INSECURE:
  FOURSTROKE_API_KEYS_FILE: # such as /keys/keys.toml
  FOURSTROKE_API_KEY:
  VLLM_API_KEY:
  FOURSTROKE_RPC_SECRET:
  FOURSTROKE_RPC_SECRET_FILE: /secrets/rpc-secret
  FOURSTROKE_REDIS_PASSWORD_FILE: /secrets/redis-password
  # Inside its container the gateway cannot see that its port is published on loopback.
  FOURSTROKE_ALLOWED_HOSTS: ${FOURSTROKE_ALLOWED_HOSTS:-gateway,host.docker.internal}
  FOURSTROKE_REDIS_URL: ${FOURSTROKE_REDIS_URL:-redis://redis:6379}
  FOURSTROKE_RESPONSE_REDIS_URL: ${FOURSTROKE_RESPONSE_REDIS_URL:-redis://response-redis:6379}
  FOURSTROKE_SCHEDULER_ADDRESS: ${FOURSTROKE_SCHEDULER_ADDRESS:-scheduler:8101}
  FOURSTROKE_WORKER_ADDRESS: ${FOURSTROKE_WORKER_ADDRESS:-worker:8102}
  FOURSTROKE_DETOK_ADDRESS: ${FOURSTROKE_DETOK_ADDRESS:-detok:8103}
  FOURSTROKE_KV_OFFLOADING_SIZE:
  FOURSTROKE_KV_OFFLOADING_PATH: /host-tier

x-after-secrets: &after-secrets
  secrets: { condition: service_completed_successfully }

x-service: &service
  restart: unless-stopped
  init: true
  entrypoint: [pin-model, run] # all keep to the commit that the first start found on the Hub
  stop_grace_period: ${STOP_GRACE_PERIOD:-45s} # longer than --shutdown-timeout
  env_file: [{ path: .env, required: false }]
  environment: *environment
  volumes: [models:/models, cache:/cache, secrets:/secrets:ro]
  depends_on: *after-secrets
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-front: &front
  <<: *service
  build: { context: ., target: front }

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 6h # time to download and load 756 GB

x-redis: &redis
  image: &redis-image redis:8.2.11-alpine # its entry point drops root
  restart: unless-stopped
  depends_on: *after-secrets
  environment: *password
  healthcheck:
    test: [CMD, sh, -c, 'REDISCLI_AUTH=$$(cat /secrets/redis-password) redis-cli -e -p 6379 ping']
    interval: 10s

services:
  # Makes the inner passwords at the first start, and exits.
  secrets:
    image: *redis-image
    entrypoint: [sh, /make-secrets.sh, /secrets]
    environment: *password
    volumes: [./deploy/make-secrets.sh:/make-secrets.sh:ro, secrets:/secrets]
    network_mode: none

  gateway:
    <<: *front
    command: [fourstroke, gateway, --host, 0.0.0.0, --port, "8000"]
    ports: ["${GATEWAY_HOST:-127.0.0.1}:${GATEWAY_PORT:-8000}:8000"]
    # A folder, because a mounted file would not show the new one that an editor puts in its place.
    volumes: [models:/models, cache:/cache, secrets:/secrets:ro, "${KEYS_FOLDER:-./deploy/keys}:/keys:ro"]
    depends_on: # so it stops first, and drains while they still run
      <<: *after-secrets
      scheduler: &started { condition: service_started }
      detok: *started
      worker: *started
      redis: *started
      response-redis: *started
    healthcheck:
      <<: *health
      test: [CMD, fourstroke, health, --target, "http://127.0.0.1:8000/ready"]

  scheduler:
    <<: *front
    command: [fourstroke, scheduler, --scheduler-listen, "0.0.0.0:8101", --metrics-listen, "0.0.0.0:9100"]
    depends_on: { <<: *after-secrets, redis: *started }
    healthcheck:
      <<: *health
      test: [CMD, fourstroke, health, --target, "127.0.0.1:8101"]

  worker:
    <<: *service
    build: { context: ., target: worker-cpu }
    volumes: [models:/models, cache:/cache, secrets:/secrets:ro, host-tier:/host-tier]
    command: [fourstroke, worker, --worker-listen, "0.0.0.0:8102", --metrics-listen, "0.0.0.0:9100"]
    healthcheck:
      <<: *health
      test: [CMD, fourstroke, health, --target, "127.0.0.1:8102"]

  detok:
    <<: *front
    command: [fourstroke, detok, --detok-listen, "0.0.0.0:8103", --metrics-listen, "0.0.0.0:9100"]
    healthcheck:
      <<: *health
      test: [CMD, fourstroke, health, --target, "127.0.0.1:8103"]

  # It holds quotas and the prompts of open requests, and writes no file. If it restarts, the scheduler fills it again.
  redis:
    <<: *redis
    command: [
      redis-server, --bind, 0.0.0.0, --port, "6379", --include, /secrets/redis.conf, --save, "",
      --appendonly, "no", --maxmemory, "${REDIS_MAXMEMORY:-2gb}",
    ]
    # A tmpfs volume is emptied when no container has it, so this one holds it while a worker restarts.
    volumes: [secrets:/secrets:ro, { type: tmpfs, target: /data }, host-tier:/host-tier:ro]

  response-redis:
    <<: *redis
    # A Redis that is killed while it rewrites its file leaves a copy, from which nothing would be purged.
    entrypoint: [sh, -c, 'rm -f temp-*.aof; exec "$$0" "$$@"', docker-entrypoint.sh]
    command: [
      redis-server, --bind, 0.0.0.0, --port, "6379", --include, /secrets/redis.conf, --save, "",
      --appendonly, "${REDIS_APPENDONLY:-yes}", --maxmemory, "${REDIS_MAXMEMORY:-2gb}",
    ]
    volumes: [secrets:/secrets:ro, redis:/data]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["${DASHBOARD_HOST:-127.0.0.1}:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 30s

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    ports: ["${DASHBOARD_HOST:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]
    environment: # anyone who reaches it may look, and there is no account to log in to
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fourstroke.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 30s

volumes:
  models: # downloads from the Hugging Face Hub
  cache: # compiled kernels and the demo model
  host-tier: # --kv-offloading-size; it takes only the memory that a worker reserves
    driver_opts: { type: tmpfs, device: tmpfs, o: "size=100%,uid=10001,mode=0700" }
  redis: # stored responses
  secrets: # the inner passwords
  prometheus:
