#!/usr/bin/env bash
# Runs a command beside an emulated machine with today's engines: machine.sh COMMAND [ARG...]
# It has Debian's next release, systemd and cgroup v2, and no way out to a network. In $MACHINE_DIR are
# `docker.sock` (with containerd's image store), `podman.sock` (without root), and `ssh`, which runs a
# command there as Podman's user, or as $LOGIN. The user `plain` has no daemon, and finds the images of Claude
# Code and Codex on /dev/vdb and /dev/vdc. The tests' images are copied from Docker. It needs root.
# With ENGINE=native, the daemons are given no images, which saves most of the time.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh
PATH=$PATH:/usr/sbin
need qemu-system-x86_64:qemu-system-x86 mmdebstrap:mmdebstrap mkfs.ext4:e2fsprogs ssh:openssh-client

kept=$(realpath -m "$target/machine")

install_debian() {
  local root=$kept/root check_age=true
  mkdir -p "$kept"
  # As this machine's apt is set, since its mirror may be a snapshot.
  eval "$(apt-config shell check_age Acquire::Check-Valid-Until/b)"
  mmdebstrap --quiet --variant=minbase --dpkgopt='path-exclude=/usr/share/doc/*' \
    --aptopt="Acquire::Check-Valid-Until $check_age" \
    --include=linux-image-cloud-amd64,tiny-initramfs,systemd-sysv,udev,libpam-systemd,dbus-user-session,openssh-server \
    --include=docker.io,docker-cli,apparmor,podman,crun,uidmap,passt,git,procps "$1" "$root"
  ssh-keygen -q -t ed25519 -N '' -f "$kept/key"
  for user in user plain; do chroot "$root" useradd --create-home --shell /bin/bash "$user"; done
  for home in root home/user home/plain; do install -D -m 644 "$kept/key.pub" "$root/$home/.ssh/authorized_keys"; done
  install -d "$root/home/plain/.config/systemd/user"
  ln -s /dev/null "$root/home/plain/.config/systemd/user/podman.socket"
  printf '[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\n' >"$root/etc/systemd/network/wired.network"
  SYSTEMD_LOG_LEVEL=err chroot "$root" systemctl --quiet enable systemd-networkd
  SYSTEMD_LOG_LEVEL=err chroot "$root" systemctl --quiet --global enable podman.socket
  install -d "$root/etc/docker"
  echo '{"features": {"containerd-snapshotter": true}}' >"$root/etc/docker/daemon.json"
  cp "$root"/boot/vmlinuz-* "$kept/kernel"
  mkfs.ext4 -q -d "$root" "$kept/disk" 12G >/dev/null
  rm -rf "$root"
}
# Raise the number when the function changes.
once machine install_debian forky 2

MACHINE_DIR=$(mktemp -d /tmp/agentnode-machine.XXXXXX)
export MACHINE_DIR
started=()
trap 'kill "${started[@]}" 2>/dev/null; wait; rm -rf "$MACHINE_DIR"' EXIT
if [ "${ENGINE:-}" = native ]; then
  truncate --size 1M "$MACHINE_DIR/images.tar"
else
  docker save agentnode-awkward "$(tag_of base)" >"$MACHINE_DIR/images.tar"
fi
for agent in claude codex; do docker save "$(tag_of "$agent")" >"$MACHINE_DIR/$agent.tar"; done
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
# Emulated, since a CI runner is often a virtual machine itself.
qemu-system-x86_64 -accel tcg -cpu Westmere -smp 2 -m 4G -nodefaults -display none -serial "file:$MACHINE_DIR/log" \
  -kernel "$kept/kernel" -append 'root=/dev/nvme0n1 rw console=ttyS0 mitigations=off' \
  -drive "file=$kept/disk,format=raw,snapshot=on,if=none,id=root" -device nvme,drive=root,serial=root \
  -drive "file=$MACHINE_DIR/images.tar,format=raw,readonly=on,if=virtio" \
  -drive "file=$MACHINE_DIR/claude.tar,format=raw,readonly=on,if=virtio" \
  -drive "file=$MACHINE_DIR/codex.tar,format=raw,readonly=on,if=virtio" \
  -nic "user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:$port-:22" &
started+=($!)

cat >"$MACHINE_DIR/ssh" <<END
#!/bin/sh
exec ssh -F none -i '$kept/key' -p $port -o BatchMode=yes -o ConnectTimeout=20 -o LogLevel=error \\
  -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ControlPath='$MACHINE_DIR/%r' "\${LOGIN:-user}@127.0.0.1" "\$@"
END
chmod +x "$MACHINE_DIR/ssh"
there=$MACHINE_DIR/ssh
LOGIN=root wait_until 400 "$there" docker info || { tail -n 40 "$MACHINE_DIR/log" >&2; exit 1; }
LOGIN=root "$there" 'chmod a+r /dev/vdb /dev/vdc; uname -sr; systemctl --version | head -n 1'
if [ "${ENGINE:-}" = native ]; then
  "$@"
  exit
fi
LOGIN=root "$there" -M -N -L "$MACHINE_DIR/docker.sock:/run/docker.sock" &
started+=($!)
"$there" -M -N -L "$MACHINE_DIR/podman.sock:/run/user/1000/podman/podman.sock" \
  -L "$MACHINE_DIR/unmanaged.sock:/run/user/1000/unmanaged.sock" &
started+=($!)
LOGIN=root "$there" 'chmod a+r /dev/vda && docker load --quiet </dev/vda' >/dev/null &
loading=$!
wait_until 60 "$there" test -r /dev/vda
"$there" 'podman load --quiet </dev/vda' >/dev/null
wait "$loading"
# As under `su` or cron, where systemd gives Podman no control groups.
LOGIN=root "$there" systemd-run --quiet --uid user --setenv XDG_RUNTIME_DIR=/run/user/1000 \
  --setenv DBUS_SESSION_BUS_ADDRESS=unix:path=/absent \
  podman --cgroup-manager cgroupfs system service --time 0 unix:///run/user/1000/unmanaged.sock
LOGIN=root "$there" 'dockerd --version; podman --version'
"$@"
