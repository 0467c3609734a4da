#!/usr/bin/env bash
# Runs an engine of the tests' own until stdin closes: engine.sh docker|podman|rootless-podman IMAGE...
# It has its own namespaces and storage, and gets the images from Docker. When it is ready, its directory
# is printed: the socket is `engine.sock` there. Making the file `restart` there kills and restarts it.
# Docker also has gVisor, and takes TLS on port 2376 of the network that the process `pid` is in.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh
PATH=$PATH:/usr/sbin
[ "$(id -u)" = 0 ] || exec sudo env "PATH=$PATH" "$0" "$@"
kind=$1

if [ "$2" != --inside ]; then
  dir=$(mktemp -d /tmp/agentnode-engine.XXXXXX)
  chmod 777 "$dir"
  start() {
    rm -f "$dir/engine.sock"
    unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$kind" --inside "$dir" >>"$dir/log" 2>&1 </dev/null &
    unshared=$!
    echo "$unshared" >"$dir/pid"
    wait_until 60 curl --fail --unix-socket "$dir/engine.sock" http://engine/_ping || { cat "$dir/log" >&2; return 1; }
    chmod 666 "$dir/engine.sock"
  }
  stop() {
    pkill -KILL -P "$unshared" || true
    wait "$unshared" || true
  }
  trap 'stop; remove_control_groups "${dir##*/}"; rm -rf "$dir"' EXIT
  start
  docker save "${@:2}" | curl --silent --show-error --fail --output /dev/null --unix-socket "$dir/engine.sock" \
    --request POST --header 'Content-Type: application/x-tar' --upload-file - http://engine/images/load
  echo "$dir"
  while read -rt 0.2 || [ $? -gt 128 ]; do
    [ ! -e "$dir/restart" ] || { stop; start; rm "$dir/restart"; }
  done
  exit
fi

cd "$3"
ip link set lo up
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
if [ "$kind" = docker ]; then
  echo '{"runtimes": {"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=none"]}}}' >daemon.json
  if [ ! -d tls ]; then
    mkdir tls
    new_key=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
    "${new_key[@]}" -subj /CN=authority -keyout authority.key -out tls/ca.pem
    signed=("${new_key[@]}" -CA tls/ca.pem -CAkey authority.key -addext 'basicConstraints=critical,CA:FALSE')
    "${signed[@]}" -subj /CN=engine -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.pem
    "${signed[@]}" -subj /CN=client -keyout tls/key.pem -out tls/cert.pem
    chmod -R a+rX tls
  fi
  dockerd --config-file daemon.json --host "unix://$PWD/engine.sock" --data-root "$PWD/data" --bridge none \
    --host tcp://127.0.0.1:2376 --tlsverify --tlscacert tls/ca.pem --tlscert server.pem --tlskey server.key \
    --iptables=false --cgroup-parent "/${PWD##*/}" &
  wait
fi

cat >containers.conf <<END
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
END
# No container may see the proxy.
export CONTAINERS_CONF=$PWD/containers.conf ftp_proxy=http://user:secret@proxy.test
podman=(podman --root "$PWD/data" --storage-driver overlay system service --time 0 "unix://$PWD/engine.sock")
if [ "$kind" = podman ]; then
  mount -t tmpfs none /var/lib
  "${podman[@]}" &
else
  # `nobody` gets subordinate ids in this mount namespace alone.
  echo nobody:200000:65536 >ids
  mount --bind ids /etc/subuid
  mount --bind ids /etc/subgid
  install -d -o nobody -m 700 home /run/user
  setpriv --reuid nobody --regid nogroup --clear-groups \
    env HOME="$PWD/home" USER=nobody XDG_RUNTIME_DIR=/run/user "${podman[@]}" &
fi
wait
