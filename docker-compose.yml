# TWINFER_API_KEY=... docker compose up                 the CPU, and the GPU kernels emulated
# TWINFER_API_KEY=... docker compose up twinfer-gpu     an NVIDIA GPU (the `gpu` profile), on port 8001
# TWINFER_API_KEY=... RENDER_GID=$(stat -c %g /dev/dri/renderD128) docker compose up twinfer-intel
#                                                       an Intel GPU (the `intel` profile), on port 8003
# TWINFER_API_KEY=... RAY_AUTH_TOKEN=... docker compose up head node
#                                                       three Ray nodes (the `cluster` profile), on port 8002
# Each serves gRPC on its port plus 81: the first on 8081.

x-server: &server
  build: .
  image: twinfer
  command: ["serve", "--examples"]
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  environment: &keys
    TWINFER_API_KEY: ${TWINFER_API_KEY:?set it to a key of your choice}
    TWINFER_ADMIN_KEY: ${TWINFER_ADMIN_KEY:-}
  volumes:
    - models:/models
    - cache:/cache

x-ray-node: &ray-node
  profiles: [cluster]
  build:
    context: .
    args:
      EXTRAS: "[ray]"
  image: twinfer-ray
  init: true
  restart: unless-stopped
  shm_size: 2gb
  entrypoint: ["bash", "-c"]
  networks: [cluster]

services:
  twinfer:
    <<: *server
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8081:8081"]

  twinfer-gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      args:
        EXTRAS: "[cuda]"
    image: twinfer-cuda
    ports: ["127.0.0.1:8001:8000", "127.0.0.1:8082:8081"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  twinfer-intel:
    <<: *server
    profiles: [intel]
    ports: ["127.0.0.1:8003:8000", "127.0.0.1:8084:8081"]
    devices: ["/dev/dri:/dev/dri"]
    # The image's user may open the GPU only as a member of the host's group that owns it. 65534 grants nothing.
    group_add: ["${RENDER_GID:-65534}"]

  # Ray's ports are open on the network `cluster` alone. Only HTTP and gRPC are published.
  head:
    <<: [*ray-node, *server]
    command:
      - >-
        read -r address < <(twinfer node --name head --ip "$$(hostname -i)" --store-mib 1024)
        && exec twinfer serve --examples --ray "$$address"
    environment:
      <<: *keys
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-}
    ports: ["127.0.0.1:8002:8000", "127.0.0.1:8083:8081"]

  node:
    <<: *ray-node
    command:
      - exec twinfer node --join head:6379 --ip "$$(hostname -i)" --store-mib 1024
    environment:
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-}
      # Ray would wait 30 s for the server to let go of a node that is told to stop, and Docker kills it after 10.
      RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: 3
    depends_on:
      head:
        condition: service_healthy
    healthcheck:
      disable: true
    deploy:
      replicas: 2

networks:
  cluster:

volumes:
  models:
  cache:
