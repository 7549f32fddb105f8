# Baton on this machine's CPUs, with its traces, metrics and dashboard:
#
#     docker compose -f deploy/compose.yaml up --build
#
# Nothing here asks for a key, so every port is published on loopback only.

name: baton

x-service: &service
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  BATON_SCHEDULER: scheduler:50051
  # Jaeger takes no metrics. Prometheus scrapes them.
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317

x-front: &front
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment: *environment

x-worker: &worker
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile.worker}
  environment:
    <<: *environment
    BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    BATON_DEVICE: cpu
    BATON_THREADS: ${BATON_THREADS:-2}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["cache:/home/baton"]
  depends_on: [scheduler]
  stop_grace_period: 40s  # --drain-timeout-s is 30
  healthcheck:
    test: [CMD, python, /opt/baton/worker_probe.py, "50052"]
    interval: 10s
    start_period: 30m

services:
  scheduler:
    <<: *front
    command: [scheduler, --host=0.0.0.0, --port=50051, --http-port=8000, --insecure]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]

  gateway:
    <<: *front
    command: [gateway, --host=0.0.0.0, --http-port=8080, --insecure]
    environment:
      <<: *environment
      BATON_DATABASE: postgresql://baton@postgres:5432/baton
      PGPASSWORD: ${POSTGRES_PASSWORD:-baton}
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [scheduler, postgres]
    stop_grace_period: 40s  # --drain-timeout-s is 30
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8080/readyz")
      interval: 10s
      start_period: 30m

  prefill:
    <<: *worker
    command: [prefill, --kv-host=0.0.0.0, --kv-port=50052, --kv-transport=grpc, --insecure]

  decode:
    <<: *worker
    command: [decode, --kv-host=0.0.0.0, --kv-port=50052, --kv-transport=grpc, --insecure]

  # It has no published port. The password counts only when the volume is first filled.
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: baton
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-baton}
    volumes: ["database:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=baton]
      interval: 10s
      start_period: 1m

  # With no configuration it takes OTLP, and keeps the latest traces in memory.
  jaeger:
    image: jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/baton.json:ro

volumes:
  cache:
  database:
  metrics:
