# KILN_POSTGRES_PASSWORD=... KILN_API_KEYS=owner:key docker compose up --build
# KILN_* and AWS_* settings go in kiln.env. docs/deployment.md lists them.
name: kiln

x-kiln: &kiln
  # The last file wins. Kiln's services have no `environment`, which would win over them all.
  env_file: [docker/defaults.env, &own { path: kiln.env, required: false }]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }
  # Reaps the processes of a compile that was killed.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s

x-worker: &worker
  <<: *kiln
  command: [kiln, worker]
  volumes: ["blobs:/var/lib/kiln/blobs", "cache:/var/cache/kiln"]
  # A file's age, since starting Python for each check would disturb the timing of models.
  healthcheck:
    test: [CMD-SHELL, "find /var/lib/kiln/worker-alive -mmin -1 | grep -q ."]
    interval: 30s
    start_period: 60s

services:
  api:
    <<: *kiln
    build: { context: ., dockerfile: docker/Dockerfile, target: api }
    command: [kiln, api, --host, 0.0.0.0, --port, "8000"]
    env_file: [docker/defaults.env, docker/api.env, *own]
    # Keys cross plain HTTP in the clear. Reach it from other hosts through a proxy that adds TLS.
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["blobs:/var/lib/kiln/blobs"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *worker
    build: { context: ., dockerfile: docker/Dockerfile, target: worker }

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: { context: ., dockerfile: docker/Dockerfile, target: gpu-worker }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  # No volume: a lost message is sent again from its job's row.
  redis:
    image: redis:7-alpine
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --protected-mode, "no", --save, ""]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 5s

  postgres:
    image: postgres:15-alpine
    environment:
      POSTGRES_USER: kiln
      POSTGRES_DB: kiln
      POSTGRES_PASSWORD: ${KILN_POSTGRES_PASSWORD:?Set KILN_POSTGRES_PASSWORD to a password of your choice}
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, kiln]
      interval: 5s

volumes:
  blobs:
  cache:
  database:
