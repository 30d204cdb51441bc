# From the repository's root: docker build -f deploy/docker/cpu.Dockerfile -t headrace-cpu:0.2.0 .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/headrace \
    && /opt/headrace/bin/pip install --no-cache-dir --constraint constraints.txt '.[msk,otel]'

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache headrace
COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001:10001
ENTRYPOINT ["headrace"]
CMD ["run", "/service/service.yaml", "--backend", "onnxruntime", "--http", "0.0.0.0:8080"]
