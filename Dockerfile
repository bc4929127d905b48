# One image for every pod of cluster/rayservice.yaml. docs/guides/clusters.md is the manual.
# torch's wheels bring CUDA's libraries and the node brings the driver, so the base needs neither.
FROM debian:bookworm-slim

# Or cpu, for an image that is gigabytes smaller.
ARG TORCH=cuda
COPY . /usr/src/octavo
RUN bash /usr/src/octavo/cluster/install.sh "$TORCH" && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 octavo

# Some clusters mount the driver there and do not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/octavo
# It needs -e OCTAVO_API_KEY, or --allow-unauthenticated. Stop it with `docker stop -t 30`.
CMD ["octavo", "serve", "--host", "0.0.0.0"]
