ARG BASE_IMAGE=python:3.11.11-slim-bookworm
FROM ${BASE_IMAGE}

# The games draw with Qt. On a GPU, torch compiles some of its kernels' launchers, and needs a C compiler.
RUN apt-get update \
 && apt-get install -y --no-install-recommends libqt5gui5 gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1001 --create-home aicrowd \
 && chmod 755 /home/aicrowd \
 && install -d -o aicrowd -g aicrowd /outputs

# Which build of the pinned torch: default (pip's choice), cpu, or cu126 for a P100 or V100.
ARG TORCH_FLAVOUR=default
# Only the pins are copied here, so a change to the code keeps this layer.
COPY requirements.txt /tmp/requirements.txt
RUN if [ "$TORCH_FLAVOUR" != default ]; then \
      pip install --no-cache-dir --constraint /tmp/requirements.txt \
        --extra-index-url "https://download.pytorch.org/whl/$TORCH_FLAVOUR" \
        "$(grep -o '^torch==[0-9.]*' /tmp/requirements.txt)+$TORCH_FLAVOUR"; \
    fi \
 && pip install --no-cache-dir -r /tmp/requirements.txt

ENV PROCGEN_KIT_IN_IMAGE=1 PYTHONUNBUFFERED=1
WORKDIR /home/aicrowd
COPY --chown=aicrowd:aicrowd . .
USER aicrowd
CMD ["./run.sh", "--train", "--rollout"]
