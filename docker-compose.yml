# Servers for development and tests: docker compose --profile postgres --profile redis up -d
# The three-service example, at http://127.0.0.1:8000/docs: docker compose --profile example up --build
# Nothing here asks for a real password, so every port is on loopback only.
name: sagabox

x-health: &health
  interval: 2s
  timeout: 10s
  retries: 45

x-example: &example
  build: .
  profiles: [example]
  restart: unless-stopped
  stop_grace_period: 30s  # longer than the relay's own grace for running handlers
  environment:
    BROKER: amqp://guest:guest@rabbitmq
    ORDERS_DATABASE: postgresql://postgres@postgres/orders
    BILLING_DATABASE: postgresql://postgres@postgres/billing
    WAREHOUSE_DATABASE: postgresql://postgres@postgres/warehouse
  depends_on:
    example-databases: {condition: service_completed_successfully}
    rabbitmq: {condition: service_healthy}

services:
  postgres:
    image: postgres:18
    profiles: [postgres, example]
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *health
      # Over TCP, because the temporary server that sets up the data listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]

  mysql:
    image: mysql:8.4
    profiles: [mysql]
    environment:
      MYSQL_ALLOW_EMPTY_PASSWORD: "yes"
    ports: ["127.0.0.1:3306:3306"]
    volumes: ["mysql:/var/lib/mysql"]
    healthcheck:
      <<: *health
      test: [CMD, mysqladmin, ping, --host=127.0.0.1]

  redis:
    image: redis:8
    profiles: [redis]
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  rabbitmq:
    image: rabbitmq:4
    profiles: [rabbitmq, example]
    hostname: rabbitmq  # its data is filed under the host's name
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *health
      # Not rabbitmq-diagnostics: run as root during the first start, it writes a cookie the server cannot read.
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]

  nats:
    image: nats:2.11-alpine
    profiles: [nats]
    command: [nats-server, --jetstream, --store_dir, /data, --http_port, "8222"]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  # The tests use it when SAGABOX_TEST_KAFKA=kafka://127.0.0.1:9092. Other containers use kafka:19092.
  kafka:
    image: apache/kafka:4.0.0
    profiles: [kafka]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: HOST://:9092,CONTROLLER://:9093,INSIDE://:19092
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTROLLER:PLAINTEXT,INSIDE:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_NUM_PARTITIONS: 4
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "127.0.0.1:9092"]

  example-databases:
    image: postgres:18
    profiles: [example]
    depends_on:
      postgres: {condition: service_healthy}
    environment: {PGHOST: postgres, PGUSER: postgres}
    command:
      - sh
      - -ec
      - for name in orders billing warehouse; do psql "$$name" -c '' 2>/dev/null || createdb "$$name"; done

  # Each service runs its own relay. An order waits in the outbox of `orders` while the broker is down.
  billing:
    <<: *example
    command: [billing]

  warehouse:
    <<: *example
    command: [warehouse]

  orders:
    <<: *example
    command: [orders, --host, 0.0.0.0]
    depends_on:  # a command that is sent before its service has ever subscribed is a dead letter
      billing: {condition: service_started}
      warehouse: {condition: service_started}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/openapi.json')"]

volumes:
  postgres:
  mysql:
  redis:
  rabbitmq:
  nats:
  kafka:
