#!/usr/bin/env bash
# Runs a command beside a one-node Kubernetes cluster: cluster.sh COMMAND [ARG...]
# The cluster has its own network, mount and process namespaces, and ends with the command, which
# shares its network alone. The tests' images are copied from Docker. It needs root.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

programs=$(realpath -m "$target/kubernetes")
export PATH=$programs/bin:$PATH:/usr/sbin
node_address=10.200.0.1

if [ "$1" != --inside ]; then
  need containerd:containerd ip:iproute2 iptables:iptables openssl:openssl
  [ -x /usr/lib/cni/ptp ] || apt_install containernetworking-plugins
  if ! have kubelet; then
    have micromamba || { echo "Install micromamba, or put Kubernetes 1.34 and etcd on PATH." >&2; exit 1; }
    micromamba create -q -y -p "$programs" -c conda-forge kubernetes-{server,node,client}=1.34 etcd
  fi
  CLUSTER_DIR=$(mktemp -d /tmp/agentnode-cluster.XXXXXX)
  export CLUSTER_DIR KUBECONFIG=$CLUSTER_DIR/admin.yaml
  # shellcheck disable=SC2317 # the trap calls it
  take_down() {
    kill -KILL "$first" 2>/dev/null || true
    wait "$unshared" 2>/dev/null || true
    remove_control_groups "${CLUSTER_DIR##*/}"
    rm -rf "$CLUSTER_DIR"
  }
  docker save agentnode-awkward "$(tag_of base)" "$(tag_of claude)" >"$CLUSTER_DIR/images.tar"
  unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" --inside >"$CLUSTER_DIR/log" 2>&1 &
  unshared=$!
  until first=$(pgrep -P "$unshared"); do sleep 0.05; done
  trap take_down EXIT
  if ! wait_until 180 test -e "$CLUSTER_DIR/ready"; then
    tail -n 20 "$CLUSTER_DIR"/log "$CLUSTER_DIR"/*.log >&2
    exit 1
  fi
  CLUSTER_PID=$first nsenter --target "$first" --net "$@"
  exit
fi

cd "$CLUSTER_DIR"
hostname node
mount --make-rshared /
for dir in /run /var/lib /var/log; do mount -t tmpfs none "$dir"; done
ip link set lo up
ip link add node type veth peer name beyond
ip address add "$node_address/24" dev node
ip link set node up && ip link set beyond up
ip route add default via 10.200.0.2
echo 1 >/proc/sys/net/ipv4/ip_forward
# The kubelet would write these for the whole machine. It is shown the values that it wants instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp /run/setting.XXXXXX)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
group=${CLUSTER_DIR##*/}
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir "/sys/fs/cgroup/$group"
else
  for controller in /sys/fs/cgroup/*/; do mkdir -p "$controller$group"; done
  for file in cpuset.cpus cpuset.mems; do cat "/sys/fs/cgroup/cpuset/$file" >"/sys/fs/cgroup/cpuset/$group/$file"; done
fi

openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=node -keyout key.pem -out cert.pem \
  -addext "subjectAltName=IP:$node_address" -addext basicConstraints=critical,CA:FALSE
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
kubectl config set-cluster test --server "https://$node_address:6443" --certificate-authority cert.pem --embed-certs
kubectl config set-credentials admin --token "$token"
kubectl config set-context test --cluster test --user admin
kubectl config use-context test

mkdir cni
cat >cni/10-pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "10.201.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni" }
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
cgroupRoot: /$group
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
podLogsDir: $PWD/pod-logs
protectKernelDefaults: true
resolvConf: ""
END

containerd --config containerd.toml >containerd.log 2>&1 &
etcd --data-dir /run/etcd --log-level error >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$node_address" \
  --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens.csv --authorization-mode RBAC \
  --service-account-key-file key.pem --service-account-signing-key-file key.pem --service-account-issuer test \
  --service-cluster-ip-range 10.202.0.0/24 --kubelet-preferred-address-types InternalIP >apiserver.log 2>&1 &

wait_until 30 test -S /run/containerd/containerd.sock
python3 "$OLDPWD/tests/stack/pause_image.py" localhost/pause:1 >pause.tar
for archive in pause.tar images.tar; do ctr -n k8s.io images import "$archive" && rm "$archive"; done
wait_until 90 kubectl get --raw /readyz
kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --root-ca-file cert.pem \
  --service-account-private-key-file key.pem >controller-manager.log 2>&1 &
kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 >scheduler.log 2>&1 &
kubelet --kubeconfig "$KUBECONFIG" --config kubelet.yaml --root-dir "$PWD/kubelet" --node-ip "$node_address" >kubelet.log 2>&1 &

# Nothing provisions volumes here, so sessions claim these.
for number in $(seq 12); do
  mkdir -p "volumes/$number"
  cat <<END
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: local-$number}, spec: {
  capacity: {storage: 20Gi}, accessModes: [ReadWriteOnce], local: {path: "$PWD/volumes/$number"},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: Exists}]}]}}}}
END
done | kubectl apply -f -
wait_until 90 kubectl wait --for condition=Ready node/node
wait_until 30 kubectl get serviceaccount default
python3 "$OLDPWD/tests/stack/policy_enforcer.py" >enforcer.log 2>&1 &
touch ready
wait
