#!/bin/sh
# Makes compose's inner passwords in the folder $1, unless they are there. REDIS_PASSWORD replaces Redis's.
set -eu
cd "$1"
umask 022 # the services run as other users, and only their containers have this volume

hex() { od -An -v -tx1 | tr -d ' \n'; }
random() { head -c 32 /dev/urandom | hex; }
write() { printf '%s\n' "$2" >"$1.new" && mv "$1.new" "$1"; }

[ -s rpc-secret ] || write rpc-secret "$(random)"
if [ -n "${REDIS_PASSWORD:-}" ]; then
    write redis-password "$REDIS_PASSWORD"
elif [ ! -s redis-password ]; then
    write redis-password "$(random)"
fi
# Each byte is escaped, so that no password can be misread as Redis's syntax.
write redis.conf "requirepass \"$(tr -d '\n' <redis-password | hex | sed 's/../\\x&/g')\""
