# scoreproxy with the server engine only, so nothing is compiled. compose.yaml uses it.
FROM python:3.12-slim
WORKDIR /src
COPY deploy/server-engine.txt ./
RUN pip install --no-cache-dir -r server-engine.txt
COPY pyproject.toml README.md ./
COPY proxy proxy
COPY scorer scorer
RUN pip install --no-cache-dir --no-deps .
USER nobody
ENTRYPOINT ["scoreproxy"]
