# The scheduler, the gateway and the client commands. It has no torch. From the repository's root:
#
#     docker build -f deploy/Dockerfile -t baton:0.1.0 .

FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/baton \
    && /opt/baton/bin/pip install --no-cache-dir --constraint requirements.lock '.[kubernetes]'

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home baton
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH PYTHONUNBUFFERED=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/baton
EXPOSE 50051 8000 8080
ENTRYPOINT ["baton"]
CMD ["--help"]
