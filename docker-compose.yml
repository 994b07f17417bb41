# TWINFER_API_KEY=... docker compose up                 the CPU, and the GPU kernels emulated
# TWINFER_API_KEY=... docker compose up twinfer-gpu     an NVIDIA GPU (the `gpu` profile), on port 8001

x-server: &server
  build: .
  image: twinfer
  command: ["serve", "--examples"]
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    TWINFER_API_KEY: ${TWINFER_API_KEY:?set it to a key of your choice}
    TWINFER_ADMIN_KEY: ${TWINFER_ADMIN_KEY:-}
  volumes:
    - models:/models
    - cache:/cache

services:
  twinfer:
    <<: *server
    ports: ["127.0.0.1:8000:8000"]

  twinfer-gpu:
    <<: *server
    profiles: [gpu]
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
  cache:
