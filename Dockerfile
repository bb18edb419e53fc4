# docker build -t lazuli .    For an NVIDIA GPU, add --build-arg 'EXTRAS=[cuda]'
# docker run --rm lazuli      Runs `lazuli doctor`.
# docker run --rm -v "$PWD:/project" lazuli python train.py
FROM debian:12-slim

# The compiler stays, since another torch needs another adapter.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && useradd --create-home lazuli \
 && install --directory --owner lazuli /project
ENV PATH=/opt/venv/bin:$PATH

# A layer of its own, because it takes gigabytes and outlasts changes to the sources.
ARG TORCH=torch==2.16.*
RUN pip install --no-cache-dir "$TORCH" numpy

ARG EXTRAS=
COPY CMakeLists.txt README.md pyproject.toml /opt/lazuli/
COPY adapter /opt/lazuli/adapter
COPY cmake /opt/lazuli/cmake
COPY include /opt/lazuli/include
COPY python /opt/lazuli/python
COPY src /opt/lazuli/src
RUN pip install --no-cache-dir "/opt/lazuli$EXTRAS"

USER lazuli
WORKDIR /project
# Builds the adapter, so that no container has to, and fails the image if it cannot compute.
RUN lazuli doctor
CMD ["lazuli", "doctor"]
