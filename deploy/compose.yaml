# llama-server from its official image, with scoreproxy in front of it on port 8081:
#   MODEL=/path/to/model.gguf docker compose -f deploy/compose.yaml up
# For an NVIDIA GPU, use the tag server-cuda and add `gpus: all` to llama-server.
services:
  llama-server:
    image: ghcr.io/ggml-org/llama.cpp:server
    command: [-m, /models/model.gguf, --host, 0.0.0.0, --port, "8080"]
    volumes:
      - ${MODEL:?set MODEL to the path of a GGUF}:/models/model.gguf:ro
  scoreproxy:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [--upstream, "llama-server:8080", --engine, server, --listen, "0.0.0.0:8081"]
    ports:
      - 127.0.0.1:8081:8081
    depends_on:
      - llama-server
