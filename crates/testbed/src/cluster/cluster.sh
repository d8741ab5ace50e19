#!/bin/sh
# A Kubernetes cluster of a control plane, cp, and the nodes n1 and n2, in this file's folder.
#
# Usage: cluster.sh up | start HOST DAEMON | signal HOST DAEMON SIGNAL | on HOST COMMAND...
#
# `up` and `start` run under the testbed's janitor, which ends all that they start. Each host is an
# init process with pid, mount, network, IPC and UTS namespaces of its own. There is no route out,
# no DNS and no kube-proxy. The folder has the images, and the objects that the cluster begins with.
set -eu

cd "$(dirname "$0")"
folder=$PWD
api=10.77.0.1
# The address of the Service `kubernetes`, at which Pods look for the API server.
service=10.79.0.1

on() {
    host=$1
    shift
    nsenter -t "$(cat "$host.init")" -m -u -i -n -p "$@"
}

kube() {
    on cp kubectl --kubeconfig "$folder/admin.conf" --cache-dir "$folder/cache" "$@"
}

await() {
    until "$@" >/dev/null 2>&1; do sleep 0.1; done
}

start() {
    on "$1" setsid -f sh "$folder/$1/$2.sh" </dev/null >>"$1-$2.log" 2>&1
}

# daemon HOST NAME COMMAND...
daemon() {
    where=$1 name=$2
    shift 2
    echo "echo \$\$ >/run/$name.pid; exec $*" >"$where/$name.sh"
    start "$where" "$name"
}

# The daemons have fixed paths under /run, /var/lib and /var/log.
make_host() {
    mkdir -p "$1/lib" "$1/log"
    setsid unshare -m -u -i -n -p --fork --mount-proc "$folder/pause" -P </dev/null >/dev/null 2>&1 &
    await pgrep -x -P $! pause
    pgrep -P $! >"$1.init"
    on "$1" sh -ec "hostname $1; ip link set lo up; echo 1 >/proc/sys/net/ipv4/ip_forward
        mount -t tmpfs run /run; mount --bind $folder/$1/lib /var/lib; mount --bind $folder/$1/log /var/log"
}

# login FILE USER GROUP
login() {
    token=$(openssl rand -hex 16)
    echo "$token" >"$1.token"
    echo "$token,$2,$2,$3" >>tokens.csv
    cat >"$1.conf" <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://$api", certificate-authority: "$folder/ca.crt"}}]
users: [{name: test, user: {token: "$token"}}]
END
}

# The server's certificate is not the CA's own, which rustls would refuse.
make_keys() {
    set -- req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30
    openssl "$@" -subj /CN=ca -keyout ca.key -out ca.crt
    openssl "$@" -subj /CN=apiserver/O=system:masters -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:127.0.0.1,IP:$api,IP:$service"
    openssl genrsa -out accounts.key 2048
}

start_control_plane() {
    make_host cp
    on cp sh -ec "ip link add br0 type bridge; ip addr add $api/24 dev br0; ip link set br0 up
        ip addr add $service/32 dev br0"
    daemon cp etcd etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379
    # etcd 3.4 cannot serve WatchList. Without the last flag, a shutdown would wait a minute for open watches.
    daemon cp apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $api --secure-port 443 \
        --tls-cert-file "$folder/api.crt" --tls-private-key-file "$folder/api.key" \
        --kubelet-client-certificate "$folder/api.crt" --kubelet-client-key "$folder/api.key" \
        --kubelet-preferred-address-types InternalIP --token-auth-file "$folder/tokens.csv" \
        --authorization-mode Node,RBAC --allow-privileged --service-cluster-ip-range 10.79.0.0/24 \
        --feature-gates WatchList=false \
        --service-account-key-file "$folder/accounts.key" --service-account-issuer https://$api \
        --service-account-signing-key-file "$folder/accounts.key" --shutdown-watch-termination-grace-period 1s
    await kube get --raw /readyz
    set -- --kubeconfig "$folder/admin.conf" --leader-elect=false --secure-port 0
    daemon cp scheduler kube-scheduler "$@"
    daemon cp controllers kube-controller-manager "$@" --root-ca-file "$folder/ca.crt" \
        --flex-volume-plugin-dir /var/lib/flex --service-account-private-key-file "$folder/accounts.key"
}

configure_node() {
    for plugins in /usr/lib/cni /usr/libexec/cni /opt/cni/bin; do
        [ ! -e $plugins/bridge ] || break
    done
    mkdir "$node/cni"
    cat >"$node/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "$pods"}}]}
END
    cat >"$node/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true # for machines that withhold CAP_SYS_RESOURCE
cni = { bin_dir = "$plugins", conf_dir = "$folder/$node/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = { runtime_type = "io.containerd.runc.v2" }
marked = { runtime_type = "io.containerd.runc.v2", options = { BinaryName = "$folder/marked-runc" } }
END
    cat >"$node/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $folder/ca.crt}}
cgroupDriver: cgroupfs
cgroupRoot: /$node
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
podPidsLimit: 512
resolvConf: ""
clusterDNS: [10.79.0.10] # nothing answers, but without one every Pod gets warning events
volumePluginDir: /var/lib/flex
# The machine's disk may be nearly full, and a collected image cannot be pulled again.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
END
}

start_node() {
    node=n$1 address=10.77.0.1$1 pods=10.78.$1.0/24
    make_host "$node"
    ip link add "$node" netns "$(cat cp.init)" type veth peer name eth0 netns "$(cat "$node.init")"
    on cp sh -ec "ip link set $node master br0 up; ip route add $pods via $address"
    on "$node" sh -ec "ip addr add $address/24 dev eth0; ip link set eth0 up; ip route add default via $api"
    # The kubelet would set these for the whole machine. It is shown files that already have its values.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        on "$node" sh -ec "f=\$(mktemp -p /run); echo ${setting#*=} >\$f; mount --bind \$f /proc/sys/${setting%=*}"
    done
    on "$node" mount --make-rshared /
    while read -r hierarchy _; do
        [ ! -d "$hierarchy" ] || mkdir -p "$hierarchy/$node"
    done <hierarchies
    configure_node
    daemon "$node" containerd containerd --config "$folder/$node/containerd.toml"
    await on "$node" test -S /run/containerd/containerd.sock
    for archive in images/*.tar; do
        on "$node" ctr -n k8s.io images import "$folder/$archive"
    done
    daemon "$node" kubelet kubelet --config "$folder/$node/kubelet.yaml" --kubeconfig "$folder/$node.conf" \
        --node-ip "$address"
}

up() {
    trap 'touch failed' EXIT
    make_keys
    login admin admin system:masters
    for node in n1 n2; do login $node system:node:$node system:nodes; done
    start_control_plane
    for number in 1 2; do start_node $number; done
    kube apply -f "$folder/objects.yaml"
    # A Pod is refused until its namespace has this.
    await kube -n sandboxes get serviceaccount default
    kube -n sandbox-driver create token sandbox-driver --duration 240h >driver.token
    trap 'touch ready' EXIT
}

# It returns once the daemon has ended.
signal() {
    # shellcheck disable=SC2016 # that host's shell expands them
    on "$1" sh -c 'pid=$(cat "/run/$0.pid") || exit 0; kill -s "$1" "$pid"
        while [ -e "/proc/$pid" ]; do sleep 0.02; done; rm "/run/$0.pid"' "$2" "$3"
}

case ${1:-} in
up | start | signal | on) "$@" ;;
*) echo "usage: $0 up | start HOST DAEMON | signal HOST DAEMON SIGNAL | on HOST COMMAND..." >&2 && exit 2 ;;
esac
