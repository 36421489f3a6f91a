FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package clusterctl

# NVRTC and NCCL, for drivers of either version of CUDA. The driver comes from the host, through NVIDIA's container toolkit.
FROM python:3.12-slim-bookworm AS cuda
RUN pip install --no-cache-dir --target /wheels/13 nvidia-cuda-nvrtc==13.0.88 "nvidia-nccl-cu13>=2.27,<3" \
    && pip install --no-cache-dir --target /wheels/12 nvidia-cuda-nvrtc-cu12==12.9.86 "nvidia-nccl-cu12>=2.27,<3" \
    && for major in 12 13; do \
        mkdir -p /local/cuda-$major/lib64 \
        && find /wheels/$major -name 'lib*.so.*' -exec cp {} /local/cuda-$major/lib64 \; || exit 1; \
    done

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ibverbs-providers libibverbs1 librdmacm1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/bulkhead bulkhead
COPY --from=cuda /local /usr/local
COPY --from=build /source/target/release/clusterctl /usr/local/bin/clusterctl
ENV HOME=/var/lib/bulkhead NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
WORKDIR /var/lib/bulkhead
EXPOSE 8000 8001 8002
# Process 1 gets no signal that it has no handler for, and a node has none while it downloads its model.
ENTRYPOINT ["tini", "--", "clusterctl"]
CMD ["up", "--host", "0.0.0.0"]
