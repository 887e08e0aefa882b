# docker build -t cpuinfer .
# docker run --rm -p 127.0.0.1:8000:8000 -v cpuinfer-cache:/home/cpuinfer/.cache cpuinfer \
#     --allowed-hosts localhost
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/cpuinfer && /opt/cpuinfer/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/cpuinfer /opt/cpuinfer
RUN useradd --create-home --uid 1000 cpuinfer && install -d -o cpuinfer /home/cpuinfer/.cache
ENV PATH=/opt/cpuinfer/bin:$PATH
USER cpuinfer
# --build-arg PULL="MODEL FLAGS" puts a model into the image, with kernels for the builder's CPU.
ARG PULL
RUN if [ -n "$PULL" ]; then cpuinfer pull $PULL; fi
# Models, and kernels compiled for each CPU that the container runs on.
VOLUME /home/cpuinfer/.cache
EXPOSE 8000
ENTRYPOINT ["cpuinfer", "serve", "--host", "0.0.0.0"]
