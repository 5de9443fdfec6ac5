FROM python:3.14-slim-bookworm

# A compiler for ALFWorld's planner, software OpenGL and GLib for SuperTuxKart, and wget for KubeRay's probes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        build-essential cmake libegl-mesa0 libegl1 libgl1 libgl1-mesa-dri libglib2.0-0 wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[alfworld,crafter,rllib,supertuxkart]" \
    && pip install --no-cache-dir --no-deps virtualhome==2.3.0

ENV HOME=/work
WORKDIR /work
CMD ["wormi", "--help"]
