FROM python:3.13-slim

COPY . /src
RUN pip install --no-cache-dir "/src[all]"
RUN useradd --uid 10001 --create-home onceward && install -d -o onceward /data

USER 10001
WORKDIR /data
ENV PYTHONPATH=/app ONCEWARD_STORE=/data/results
CMD ["onceward", "worker"]
