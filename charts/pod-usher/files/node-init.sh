# Runs $SCRIPT once per boot and version, then creates $READY_FILE and waits.
# A failure ends the container, so the kubelet retries with back-off and keeps the output.
set -euf

script=$STATE_DIR/script stamp=$STATE_DIR/done
wanted="$(cat /proc/sys/kernel/random/boot_id) $SCRIPT_HASH"

run() {
  # The interpreter is called by name, because many nodes mount /run noexec.
  read -r first_line <"$script" || true
  case $first_line in
    '#!'*) set -- ${first_line#??} "$script" ;;
    *) set -- /bin/sh "$script" ;;
  esac
  if [ "$RUN_ON" = host ]; then
    set -- env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root \
      NODE_NAME="$NODE_NAME" nsenter -t 1 -m -u -i -n -p -- "$@"
  fi
  "$@" </dev/null
}

if [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
  echo "node-init: this script has already run since the node booted"
else
  mkdir -p "$STATE_DIR"
  rm -f "$stamp" "$script" # A version that fails half-way may have undone the one before.
  (umask 077 && printf %s "$SCRIPT" >"$script")
  unset SCRIPT
  echo "node-init: running the script"
  run || {
    status=$?
    echo "node-init: the script failed with status $status, and will be retried" >&2
    exit $status
  }
  echo "$wanted" >"$stamp"
  echo "node-init: the script succeeded"
fi

trap 'kill $! 2>/dev/null; exit 0' TERM INT
: >"$READY_FILE"
while :; do
  sleep 86400 &
  wait $!
done
