#!/bin/bash
# Builds the images, starts a one-node cluster, runs the tests on its network, and removes it all again.
# The README's steps then run again on an IPv6 cluster, unless there are arguments, which go to pytest.
# Needs root on Debian 12 with cgroup v1; downloads are cached.
set -euo pipefail
cd "$(dirname "$0")/../.."

[[ $EUID == 0 && -d /sys/fs/cgroup/memory ]] && command -v apt-get >/dev/null ||
  { echo "make e2e needs root on Debian 12 with cgroup v1" >&2; exit 2; }

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/pod-usher-tests/e2e
NODELAB_STATE=$(mktemp -d /tmp/usher-e2e.XXXXXX)
export NODELAB_STATE NODELAB_BIN=$NODELAB_STATE/bin NODELAB_TOOLS=$CACHE/tools

finish() {
  local status=$?
  wait # for a build that is still writing here
  [[ ! -d $NODELAB_STATE/data ]] || tests/e2e/cluster.sh down
  [[ $status == 0 || ! -d $NODELAB_STATE/log ]] || tail -n 3 "$NODELAB_STATE"/log/*.log | cut -c -300 >&2
  rm -rf --one-file-system "$NODELAB_STATE"
}
trap finish EXIT

mkdir "$NODELAB_STATE/released"
.venv/bin/python -m tests.support.released "$NODELAB_STATE/released"
tests/e2e/build.sh "$CACHE" "$NODELAB_STATE" "e2e=$PWD" "released=$NODELAB_STATE/released" &
build=$!
.venv/bin/python -m tests.e2e.programs "$NODELAB_BIN"
wait $build

# test_on FAMILY "IMAGE_TAG..." PYTEST_ARGUMENTS...
test_on() {
  export NODELAB_FAMILY=$1
  tests/e2e/cluster.sh up
  for tag in $2; do
    tests/e2e/cluster.sh exec ctr images import "$NODELAB_STATE/$tag.tar"
  done
  echo "run.sh: the $1 cluster is up at $SECONDS s"
  tests/e2e/cluster.sh exec .venv/bin/pytest -v --durations=5 "${@:3}"
  tests/e2e/cluster.sh down
}

test_on IPv4 "e2e released" tests/e2e "$@"
[[ $# != 0 ]] || test_on IPv6 e2e tests/e2e/test_readme.py
