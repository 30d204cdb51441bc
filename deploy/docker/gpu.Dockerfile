# From the repository's root: docker build -f deploy/docker/gpu.Dockerfile -t headrace-gpu:0.2.0 .
ARG CUDA=13.0.1

# PyCUDA compiles as it installs.
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/headrace \
    && /opt/headrace/bin/pip install --no-cache-dir --constraint constraints.txt '.[gpu,msk,otel]'

# PyCUDA links to cuRAND, which the smaller base image lacks.
FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /cache headrace
COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001:10001
ENTRYPOINT ["headrace"]
CMD ["run", "/service/service.yaml", "--backend", "tensorrt", "--http", "0.0.0.0:8080"]
