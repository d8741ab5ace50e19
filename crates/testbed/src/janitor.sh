#!/bin/sh
# Keeps one testbed's folder, cgroups and namespaces, and removes them when its input ends.
#
# Usage: janitor.sh FOLDER
#
# It prints "ready PID", where PID is in the namespaces, and then starts FOLDER/NAME.sh in there
# for each NAME that it reads. Everything that it starts stays under cgroups named after the
# folder, which is how it knows that a process is its own.
set -eu

folder=$1
name=${folder##*/}

# Prints "MOUNTPOINT TYPE OPTIONS" for each cgroup hierarchy.
hierarchies() {
    awk '$3 == "cgroup" || $3 == "cgroup2" { print $2, $3, $4 }' /proc/self/mounts |
        grep '^/sys/fs/cgroup' | sort -u
}

# Prints where the testbed's cgroup goes in a hierarchy. On v2 only the root can both hold
# processes and hand controllers down.
cgroup_in() {
    own=
    if [ "$2" = cgroup ]; then
        own=$(awk -F: -v options=",$3," '
            $2 != "" && index(options, "," $2 ",") { print $3; exit }' /proc/self/cgroup)
    fi
    [ -d "$1$own" ] || own=
    echo "$1${own%/}/$name"
}

make_cgroups() {
    hierarchies >"$folder/hierarchies"
    while read -r mount type options; do
        cgroup=$(cgroup_in "$mount" "$type" "$options")
        echo "$cgroup" >>"$folder/cgroups"
        mkdir "$cgroup"
        if [ "$type" = cgroup ] && [ -e "$cgroup/cpuset.cpus" ]; then
            cat "${cgroup%/*}/cpuset.cpus" >"$cgroup/cpuset.cpus"
            cat "${cgroup%/*}/cpuset.mems" >"$cgroup/cpuset.mems"
        fi
    done <"$folder/hierarchies"
}

# Runs inside the namespaces. The daemons' fixed paths get private copies.
prepare() {
    umount -l /sys/fs/cgroup
    grep -q '^/sys/fs/cgroup ' "$folder/hierarchies" || mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r mount type options; do
        # crun refuses a host that has both versions of cgroups.
        if [ "$mount" = /sys/fs/cgroup/unified ] && runc --version | grep -q '^crun'; then
            continue
        fi
        mkdir -p "$mount"
        [ "$type" = cgroup ] || options=rw
        options=$(echo "$options" | sed 's/,release_agent=[^,]*//')
        mount -t "$type" -o "$options" "$type" "$mount"
    done <"$folder/hierarchies"
    if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
        mkdir /sys/fs/cgroup/daemons
        echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
        sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
    fi
    for private in /run /dev/shm /var/lib; do
        mount -t tmpfs tmpfs "$private"
    done
    mkdir /run/etc /run/etc-work
    mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work /etc
    rm -rf /etc/resolv.conf /etc/docker /etc/containers/storage.conf /etc/cni
    echo 'nameserver 10.200.0.53' >/etc/resolv.conf
    busybox ip link set lo up
}

serve() {
    echo "ready $$"
    while read -r script; do
        setsid -f sh "$folder/$script.sh" </dev/null >>"$folder/$script.log" 2>&1
    done
}

# Prints the testbed's cgroups, the deepest first.
own_cgroups() {
    while read -r cgroup; do
        [ ! -d "$cgroup" ] || find "$cgroup" -depth -type d
    done <"$folder/cgroups"
}

clean_up() {
    set +e
    rounds=0
    while [ -n "$(own_cgroups)" ] && [ $((rounds += 1)) -le 300 ]; do
        own_cgroups | while read -r cgroup; do
            [ ! -e "$cgroup/freezer.state" ] || echo THAWED >"$cgroup/freezer.state"
            while read -r pid; do
                # A process in another pid namespace is listed as 0.
                [ "$pid" -gt 1 ] && kill -KILL "$pid"
            done <"$cgroup/cgroup.procs"
            rmdir "$cgroup"
        done
        sleep 0.05
    done
    # The mounts went with the last process in their namespace.
    rm -rf --one-file-system "$folder"
} 2>/dev/null

case ${2:-keep} in
keep)
    mkdir -m 700 "$folder"
    : >"$folder/cgroups"
    trap clean_up EXIT
    trap 'exit 1' HUP INT TERM PIPE
    printf '%s\n' "$JANITOR" >"$folder/janitor.sh"
    make_cgroups
    sh "$folder/janitor.sh" "$folder" enter
    ;;
enter)
    while read -r cgroup; do
        echo $$ >"$cgroup/cgroup.procs"
    done <"$folder/cgroups"
    exec unshare --net --mount --cgroup sh "$folder/janitor.sh" "$folder" prepare
    ;;
prepare)
    prepare
    # Orphans need a reaper of their own: the kernel gives a wait status only once it has run.
    exec tini-static -s -- sh "$folder/janitor.sh" "$folder" serve
    ;;
serve) serve ;;
esac
