# An image that serves models on the CPU. docs/install.md says how to run it.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /src
RUN python -m venv /opt/fleetwing && /opt/fleetwing/bin/pip install --no-cache-dir "/src[parquet]"

FROM ${BASE}
RUN useradd --uid 10001 --no-create-home --home-dir /cache fleetwing && install -d -o fleetwing -m 700 /cache
COPY --from=build /opt/fleetwing /opt/fleetwing
# Downloaded models and packed weights both follow XDG_CACHE_HOME.
ENV PATH=/opt/fleetwing/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001
VOLUME /cache
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --start-period=15m CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
# A container must listen on every address, and Docker publishes ports past the host's firewall. So it needs a key.
ENTRYPOINT ["sh", "-c", ": \"${FLEETWING_API_KEY:?set it to the key that clients must send}\"; exec fleetwing serve --host 0.0.0.0 \"$@\"", "fleetwing"]
