name: onceward

x-database-password: &database-password ${POSTGRES_PASSWORD:-temporal}

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: *database-password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, temporal]
      interval: 2s
      retries: 60

  schema:
    image: temporalio/admin-tools:1.30.1
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      SQL_PASSWORD: *database-password
    volumes:
      - ./deploy:/deploy:ro
    entrypoint: [sh, /deploy/schema.sh]

  temporal:
    image: temporalio/server:1.30.1
    restart: unless-stopped
    depends_on:
      schema: {condition: service_completed_successfully}
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *database-password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal.yml
    volumes:
      - ./deploy:/deploy:ro
    ports:
      - 127.0.0.1:7233:7233

  namespace:
    image: temporalio/admin-tools:1.30.1
    depends_on: [temporal]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    volumes:
      - ./deploy:/deploy:ro
    entrypoint: [sh, /deploy/namespace.sh]

  ui:
    image: temporalio/ui:2.34.0
    restart: unless-stopped
    depends_on: [temporal]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:8233:8080

  worker:
    build: .
    init: true
    restart: unless-stopped
    depends_on:
      namespace: {condition: service_completed_successfully}
    env_file:
      - {path: .env, required: false}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      ONCEWARD_METRICS: 0.0.0.0:9464
      ONCEWARD_STORE: /data/results
    volumes:
      - data:/data
      - ${APP_FOLDER:-./examples}:/app:ro
    # Longer than your slowest write's timeout, plus 5 s. The default timeout is 30 s.
    stop_grace_period: ${STOP_GRACE_PERIOD:-60s}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

volumes:
  postgres:
  data:
  prometheus:
