#!/bin/bash
# Prepares what cluster.sh needs, and builds images from their Dockerfiles. Needs root on Debian.
#
#   build.sh CACHE OUT TAG=SOURCE...   leaves Debian's packages in CACHE/tools and each image in OUT/TAG.tar
#
# The packages are only unpacked, so nothing is installed on the machine and no service starts.
set -euo pipefail

CACHE=$1 OUT=$2 IMAGES=("${@:3}")
TOOLS=$CACHE/tools
BASE=localhost/python:stand-in
POLICY=--signature-policy=$CACHE/policy.json
PACKAGES=(
  buildah busybox-static containerd containernetworking-plugins iproute2 iptables mmdebstrap prometheus runc
  libbpf1 libdevmapper1.02.1 libelf1 libgpgme11 libassuan0 libip4tc2 libip6tc2 libmnl0
  libnetfilter-conntrack3 libnfnetlink0 libnftnl11 libsubid4 libxtables12
)

export PATH=$TOOLS/usr/bin:$TOOLS/usr/sbin:$PATH

unpack_tools() {
  [[ $(cat "$TOOLS/packages" 2>/dev/null) != "${PACKAGES[*]}" ]] || return 0
  rm -rf "$TOOLS" && mkdir -p "$TOOLS/debs" && cd "$TOOLS/debs"
  # A list that fails to update is fatal only if a package is then missing.
  apt-get update --quiet=2 || true
  apt-get download --quiet=2 -o APT::Sandbox::User=root "${PACKAGES[@]}"
  printf '%s\n' ./*.deb | xargs -I{} dpkg -x {} "$TOOLS"
  cd "$CACHE" && rm -r "$TOOLS/debs"
  echo "${PACKAGES[*]}" >"$TOOLS/packages"
}

# In a mount namespace of its own, so that none of its mounts stays behind.
buildah() {
  LD_LIBRARY_PATH=$(echo "$TOOLS"/usr/lib/*-linux-gnu) unshare --mount buildah \
    --root "$CACHE/images" --runroot "$CACHE/run" --storage-driver overlay "$@"
}

# Stands in for python:slim, so that the tests need no image registry.
make_base() {
  [[ ! -e $CACHE/base/complete ]] || return 0
  rm -rf --one-file-system "$CACHE/base" && mkdir "$CACHE/base"
  # Only unpacked, which takes a fraction of the time of installing.
  mmdebstrap --quiet --variant=extract \
    --include=base-files,coreutils,dash,util-linux,python3-pip,python3-venv,python-is-python3 \
    bookworm "$CACHE/base/root.tar"
  printf 'FROM scratch\nADD root.tar /\nENV PATH=/usr/sbin:/usr/bin:/sbin:/bin\n' >"$CACHE/base/Dockerfile"
  buildah build "$POLICY" --quiet --tag $BASE "$CACHE/base"
  rm "$CACHE/base/root.tar" && touch "$CACHE/base/complete"
}

build_images() {
  # pip inside the build trusts what this machine trusts, which a package proxy needs.
  local trusted=/etc/ssl/certs/ca-certificates.crt
  local flags=("$POLICY" --quiet --layers --pull-never --network host --runtime runc
    --volume "$trusted:$trusted:ro" --build-arg "BASE=$BASE")
  local image tag source
  for image in "${IMAGES[@]}"; do
    tag=${image%%=*} source=${image#*=}
    # The first stage gets a name, so that its layers outlive the pruning and the next run reuses them.
    buildah build "${flags[@]}" --target build --tag "localhost/pod-usher:$tag-build" "$source"
    buildah build "${flags[@]}" --tag "localhost/pod-usher:$tag" "$source"
    buildah push "$POLICY" --quiet "localhost/pod-usher:$tag" "docker-archive:$OUT/$tag.tar:localhost/pod-usher:$tag"
  done
  buildah rm --all >/dev/null # what an interrupted build has left
  buildah rmi --prune >/dev/null
}

mkdir -p "$CACHE"
exec 9>"$CACHE/lock" && flock 9
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$CACHE/policy.json" # all images are made here
for step in unpack_tools make_base build_images; do
  $step
  echo "build.sh: $step done at $SECONDS s"
done
