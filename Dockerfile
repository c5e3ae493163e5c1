# docker build -t normserve .                    every back end
# docker build -t normserve:cpu --target cpu .   the CPU back end alone
# hadolint global ignore=DL3008
# Rule DL3008 asks for pinned versions of Debian packages, but Debian keeps only the newest version of each.

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /cache --shell /usr/sbin/nologin normserve \
    && install -d -m 0777 /cache /data /data/plans /scratch
ENV PATH=/opt/normserve/bin:$PATH \
    NUMBA_CACHE_DIR=/opt/normserve/kernels


FROM base AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/pip \
    && python3 -m venv --without-pip /opt/normserve
WORKDIR /src
# Install the dependencies first, with an empty package, so that Docker reuses their layer when only the source changes.
COPY pyproject.toml constraints.txt ./
RUN mkdir service \
    && /opt/pip/bin/pip --python /opt/normserve install --no-cache-dir -c constraints.txt ".[gles,onnx,s3]"
COPY README.md ./
COPY service service
# `normserve devices` compiles the common CPU kernels into the image, so that the server starts faster. The cache is
# keyed by the processor's model and features. On a different processor, the server ignores it and compiles its own.
RUN /opt/pip/bin/pip --python /opt/normserve install --no-cache-dir --no-deps --force-reinstall . \
    && NORMSERVE_BACKENDS=cpu normserve devices


FROM base AS server
# Uploaded models go to /scratch and the drivers' caches to /cache, so that a large upload cannot fill the disk that
# a driver needs to compile. The cache cannot be in /tmp, because PoCL loads libraries from it and Docker mounts a tmpfs
# with noexec.
#
# A published port reaches only a server that listens on every address. With no API key, the server still refuses a
# request whose Host is a domain name that NORMSERVE_ALLOWED_HOSTS does not list, which keeps web pages out.
ENV NORMSERVE_HOST=0.0.0.0 \
    NORMSERVE_STORE=/data/plans \
    HOME=/cache \
    TMPDIR=/scratch \
    XDG_CACHE_HOME=/cache
VOLUME ["/cache", "/data", "/scratch"]
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python3", "-ISc", "import http.client, os; \
port = os.environ.get('NORMSERVE_PORT', ''); \
server = http.client.HTTPConnection('127.0.0.1', int(port) if port.isdigit() else 8000); \
server.request('GET', '/readyz'); \
raise SystemExit(server.getresponse().status != 200)"]
ENTRYPOINT ["normserve"]
CMD ["serve"]


FROM server AS cpu
ENV NORMSERVE_BACKENDS=cpu
COPY --from=build /opt/normserve /opt/normserve
USER 10001:10001


FROM server AS full
# NVIDIA's container runtime mounts its driver libraries when the container gets a GPU. The two files that are written
# here register those libraries with the OpenCL and EGL loaders.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        libegl-mesa0 libegl1 libgl1-mesa-dri libgles2 libxext6 ocl-icd-libopencl1 pocl-opencl-icd \
    && rm -rf /var/lib/apt/lists/* \
    && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build /opt/normserve /opt/normserve
USER 10001:10001
