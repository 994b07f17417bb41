#!/bin/sh
# Runs a command in a network namespace that has only loopback, where the system allows one.
# Ray's outward calls are turned off in any case: this is a second guard.
if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
    exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
echo "no network namespace is available, so the cluster runs on this machine's own loopback" >&2
exec "$@"
