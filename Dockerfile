# Any image with Python 3.11+ as `python`, a shell and nsenter (for node init scripts) will do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src
COPY requirements.lock .
# The base's pip fills the environment, so that the environment holds no pip of its own.
RUN python -m venv --without-pip /opt/usher \
 && python -m pip --python /opt/usher/bin/python install --quiet --no-deps --no-compile -r requirements.lock \
 && python -m compileall -q -j0 /opt/usher
COPY pyproject.toml README.md ./
COPY webhook webhook
RUN python -m pip wheel --quiet --no-deps --wheel-dir /wheel . \
 && python -m pip --python /opt/usher/bin/python install --quiet --no-deps /wheel/*.whl

FROM ${BASE}
# The official images ship the standard library without bytecode, and a read-only root
# file system would make every start compile it again.
RUN python -m compileall -q -j0 -x '/(site-packages|test|idlelib|tkinter|lib2to3)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/usher /opt/usher
ENV PATH=/opt/usher/bin:$PATH
USER 65532:65532
ENTRYPOINT ["usher"]
CMD ["--help"]
