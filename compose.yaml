# `docker compose up` serves the demo model on a CPU. docs/deploying.md has the rest.
# Any FOURSTROKE_* variable in a file named .env reaches all four services.
name: fourstroke

x-environment: &environment
  FOURSTROKE_MODEL: ${FOURSTROKE_MODEL:-}
  FOURSTROKE_API_KEY: ${FOURSTROKE_API_KEY:-}
  HF_TOKEN: ${HF_TOKEN:-}
  # The inner ports are not published. Set both secrets if others can reach this host's Docker networks.
  FOURSTROKE_RPC_SECRET: ${FOURSTROKE_RPC_SECRET:-not-a-secret}
  FOURSTROKE_REDIS_URL: redis://:${REDIS_PASSWORD:-not-a-secret}@redis:6379
  FOURSTROKE_SCHEDULER_ADDRESS: scheduler:8101
  FOURSTROKE_WORKER_ADDRESS: worker:8102
  FOURSTROKE_DETOK_ADDRESS: detok:8103

x-service: &service
  restart: unless-stopped
  init: true
  stop_grace_period: ${STOP_GRACE_PERIOD:-45s} # longer than --shutdown-timeout
  env_file: [{ path: .env, required: false }]
  environment: *environment
  volumes: [models:/models, cache:/cache]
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

services:
  gateway:
    <<: *front
    command: [fourstroke, gateway, --host, 0.0.0.0, --port, "8000"]
    ports: ["${GATEWAY_HOST:-127.0.0.1}:${GATEWAY_PORT:-8000}:8000"]
    depends_on: [scheduler, detok, worker] # so it stops first, and drains while they still run
    healthcheck:
      <<: *health
      test: [CMD, fourstroke, health, --target, "http://127.0.0.1:8000/ready"]

  scheduler:
    <<: *front
    command: [fourstroke, scheduler, --scheduler-listen, "0.0.0.0:8101", --metrics-listen, "0.0.0.0:9100"]
    depends_on: [redis]
    healthcheck:
      <<: *health
      test: [CMD, fourstroke, health, --target, "127.0.0.1:8101"]

  worker:
    <<: *service
    build: { context: ., target: worker-cpu }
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

  redis:
    image: redis:8.2.1-alpine # its entry point drops root
    restart: unless-stopped
    # With appendonly, stored responses outlive a restart, and prompts reach the volume.
    command:
      - redis-server
      - --bind
      - 0.0.0.0
      - --port
      - "6379"
      - --requirepass
      - ${REDIS_PASSWORD:-not-a-secret}
      - --save
      - ""
      - --appendonly
      - ${REDIS_APPENDONLY:-yes}
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-not-a-secret}
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 10s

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
  redis:
  prometheus:
