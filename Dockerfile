# Debian 12, because 13 has no OpenCL driver for Intel's GPUs.
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY kernels kernels
COPY runtime runtime
COPY service service
# For example: --build-arg EXTRAS=[openvino,otel]
ARG EXTRAS=""
RUN python -m venv /opt/twinfer \
    && /opt/twinfer/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM python:3.11-slim-bookworm
# PoCL links each kernel with `ld -lgcc -lc`. Intel's driver is for x86-64 alone.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends binutils libc6-dev libgcc-12-dev \
        $([ "$(dpkg --print-architecture)" = amd64 ] && echo intel-opencl-icd) \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/twinfer /opt/twinfer
# NVIDIA's container toolkit mounts its OpenCL driver, but not the file that announces it.
RUN mkdir -p /etc/OpenCL/vendors \
    && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd \
    && useradd --uid 10001 --create-home twinfer \
    && install -d -o twinfer /models /cache
ENV PATH=/opt/twinfer/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TWINFER_HOST=0.0.0.0 \
    TWINFER_PORT=8000 \
    TWINFER_GRPC_PORT=8081 \
    TWINFER_MODELS=/models \
    TWINFER_CACHE=/cache
USER 10001
VOLUME ["/models", "/cache"]
EXPOSE 8000 8081
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "-m", "twinfer.service.healthcheck"]
ENTRYPOINT ["twinfer"]
CMD ["serve"]
