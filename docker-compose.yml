# KILN_POSTGRES_PASSWORD=... docker compose up --build
name: kiln

x-kiln: &kiln
  environment:
    KILN_BROKER_URL: redis://redis:6379/0
    KILN_DATABASE_URL: postgresql+psycopg://kiln@postgres/kiln
    KILN_STORAGE_URL: file:///var/lib/kiln/blobs
    # Kept out of the URL, where it would need escaping.
    PGPASSWORD: ${KILN_POSTGRES_PASSWORD:?Set KILN_POSTGRES_PASSWORD to a password of your choice}
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }
  # Reaps the processes of a compile that was killed.
  init: true
  restart: unless-stopped

services:
  api:
    <<: *kiln
    build: { context: ., dockerfile: docker/Dockerfile, target: api }
    # The API checks no keys, so it is published on loopback only.
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["blobs:/var/lib/kiln/blobs"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s

  worker:
    <<: *kiln
    build: { context: ., dockerfile: docker/Dockerfile, target: worker }
    volumes: ["blobs:/var/lib/kiln/blobs", "cache:/var/cache/kiln"]

  # No volume: a lost message is sent again from its job's row.
  redis:
    image: redis:7-alpine
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  postgres:
    image: postgres:15-alpine
    environment:
      POSTGRES_USER: kiln
      POSTGRES_PASSWORD: ${KILN_POSTGRES_PASSWORD:?Set KILN_POSTGRES_PASSWORD to a password of your choice}
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kiln]
      interval: 5s

volumes:
  blobs:
  cache:
  database:
