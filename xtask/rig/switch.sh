#!/bin/bash
# Sourced by the tasks that need hosts around a switch, on links of a fixed rate. It runs the task again
# in a namespace of its own, the switch, which vanishes with its last process, and gives it these
# functions. Needs root, iproute2 and util-linux, and RINGSPAN exported.

if [ -z "${SHAPED_BED_INSIDE:-}" ]; then
    exec env SHAPED_BED_INSIDE=1 unshare --net --pid --mount-proc --kill-child "$0" "$@"
fi
mount -t tmpfs run /run

# build_bed HOSTS MBIT_PER_SECOND MTU: host N is the namespace nodeN, on network 0. The switch itself is at
# 10.77.0.254.
build_bed() {
    local host
    ip link set dev lo up
    for ((host = 0; host < $1; host++)); do
        ip netns add "node$host"
        ip -n "node$host" link set dev lo up
    done
    add_network "$1" 0 "$2" "$3"
    ip address add 10.77.0.254/24 dev switch0
}

# add_network HOSTS NUMBER MBIT_PER_SECOND MTU: gives each host the interface ethNUMBER at 10.77.NUMBER.N+1,
# behind portN-NUMBER of a switch of its own. That is shaped both ways.
add_network() {
    local host shape=(root tbf rate "${3}mbit" burst 256kb latency 100ms)
    ip link add name "switch$2" up type bridge
    for ((host = 0; host < $1; host++)); do
        ip link add name "port$host-$2" mtu "$4" type veth peer name "eth$2" mtu "$4" netns "node$host"
        ip link set dev "port$host-$2" master "switch$2" up
        ip -n "node$host" address add "10.77.$2.$((host + 1))/24" dev "eth$2"
        ip -n "node$host" link set dev "eth$2" up
        tc qdisc add dev "port$host-$2" "${shape[@]}"
        tc -n "node$host" qdisc add dev "eth$2" "${shape[@]}"
    done
}

# allreduce RANKS SIZE: prints the table of a checked allreduce, with a rank on each host.
allreduce() {
    local rank pid pids=() status=0
    for ((rank = 0; rank < $1; rank++)); do
        RINGSPAN_RANK=$rank RINGSPAN_SIZE=$1 RINGSPAN_ADDR=10.77.0.1:29400 \
            ip netns exec "node$rank" "$RINGSPAN" bench allreduce --transport tcp -T 60 \
            --sizes "$2" -w 1 -n 3 -a max &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid" || status=1; done
    return "$status"
}
