# scoreproxy with the server engine only, so nothing is compiled. compose.yaml uses it.
FROM python:3.12-slim
WORKDIR /src
COPY pyproject.toml README.md ./
COPY proxy proxy
COPY scorer scorer
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | grep -v llama-cpp-python > requirements.txt \
    && pip install --no-cache-dir -r requirements.txt \
    && pip install --no-cache-dir --no-deps .
USER nobody
ENTRYPOINT ["scoreproxy"]
