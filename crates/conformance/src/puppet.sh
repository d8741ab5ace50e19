#!/bin/sh
# As a workload:  graceful | stubborn | server | exit CODE
# Through exec:   write FILE TEXT | read FILE | namespace KIND | exit CODE | hang

hog() {
    text=x
    while :; do text=$text$text; done
}

recurse() {
    # shellcheck disable=SC2264 # the stack is meant to overflow
    recurse
}

listen() {
    httpd -f -p 8080 -h /www &
    server=$!
}

case $1 in
graceful) trap 'exit 143' TERM ;;
stubborn) trap '' TERM ;;
server) trap 'exit 143' TERM && listen ;;
exit) exit "$2" ;;
write) printf %s "$3" >"$2" && exit 0 || exit 1 ;;
read) exec cat "$2" ;;
namespace) exec readlink "/proc/self/ns/$2" ;;
hang) exec sleep 86400 ;;
*) exit 64 ;;
esac

trap '' HUP
mkfifo /dev/puppet
exec 3<>/dev/puppet
while :; do
    # The timeout bounds the wait of a signal that comes just before the read. It covers only the
    # first letter, because a read that runs out in the middle of a line loses what it has.
    # shellcheck disable=SC3045 # busybox has both options
    read -r -n 1 -t 0.2 initial <&3 || continue
    read -r rest argument <&3
    case $initial$rest in
    exit) exit "$argument" ;;
    crash) recurse ;;
    hog) hog ;;
    child-hog) (hog) ;;
    child-hog-then-exit) (hog) || exit 0 ;;
    listen) listen ;;
    deafen) kill "$server" ;;
    esac
done
