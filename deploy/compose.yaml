# docker compose -f deploy/compose.yaml up
#
# The server on 127.0.0.1:50051, Prometheus on 127.0.0.1:9090 and Grafana on 127.0.0.1:3000.
# `--profile gpu` adds a second server, on a GPU. `--profile load` adds five minutes of requests.
# `--profile train` adds ten minutes of an elastic job, with three workers.

name: fanfold

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *confined
  restart: unless-stopped
  # By default a log never rotates. Both Docker and Podman have this driver.
  logging: {driver: json-file, options: {max-size: 20m}}

x-server-settings: &server-settings
  # Only this host and this stack's network reach the port. Add TLS before publishing it further.
  FANFOLD_INSECURE: "true"
  FANFOLD_STATE_DIR: /var/lib/fanfold
  FANFOLD_CHECKPOINT_INTERVAL: 5m
  FANFOLD_SPILL_DIR: /var/lib/fanfold  # The rest of the container is read-only.
  FANFOLD_DRAIN_TIMEOUT: 30s
  FANFOLD_LOG_FORMAT: json
  # Lets in the containers that mount the sockets and have the group 10001.
  FANFOLD_SOCKET_MODE: "660"

x-server: &server
  <<: *service
  # The drain, and then the last checkpoint.
  stop_grace_period: 2m

services:
  server:
    <<: *server
    build: {context: .., target: cpu}
    environment: *server-settings
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    volumes: ["state:/var/lib/fanfold", "sockets:/run/fanfold"]

  server-gpu:
    <<: *server
    profiles: [gpu]
    build: {context: .., target: cuda}
    environment:
      <<: *server-settings
      FANFOLD_LISTEN: 0.0.0.0:50051,unix:/run/fanfold/gpu.sock
      FANFOLD_TARGET: unix:/run/fanfold/gpu.sock  # For the health check.
    ports: ["127.0.0.1:50052:50051"]
    volumes: ["gpu-state:/var/lib/fanfold", "sockets:/run/fanfold", "gpu-kernels:/var/cache/fanfold"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  # Also the pattern for a job: any user, the server's group, and the sockets.
  load:
    <<: *confined
    profiles: [load]
    build: {context: .., target: cpu}
    entrypoint: [fanfold-load]
    command: [--workload=medium, "--concurrency=1:16", --duration=1m]
    environment:
      FANFOLD_TARGET: unix:/run/fanfold/fanfold.sock
    user: "65534:65534"
    group_add: ["10001"]
    volumes: ["sockets:/run/fanfold:ro"]
    network_mode: none
    healthcheck: {disable: true}
    depends_on:
      server: {condition: service_healthy}

  # The workers reach the server over TCP, as they would from other machines.
  worker:
    <<: *confined
    profiles: [train]
    build: {context: .., target: worker}
    environment:
      FANFOLD_TARGET: server:50051
    init: true  # Python would ignore SIGTERM as the first process.
    deploy: {replicas: 3}
    depends_on:
      server: {condition: service_healthy}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      # Whoever reaches the port may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fanfold.json
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

volumes:
  state:
  gpu-state:
  gpu-kernels:
  sockets:
    # Not named after the project, so that containers outside this stack can mount it.
    name: ${FANFOLD_SOCKETS_VOLUME:-fanfold-sockets}
  metrics:
  grafana:
