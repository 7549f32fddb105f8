#!/usr/bin/env bash
# Installs PostgreSQL from conda-forge into the given folder.
set -euo pipefail
command -v micromamba >/dev/null || { echo "PostgreSQL is installed with micromamba, which is missing" >&2; exit 1; }
earlier=$(readlink "$1" || true)
if [[ $earlier =~ ^/var/tmp/baton-postgres-[[:alnum:]]+/env$ ]]; then rm -rf "${earlier%/env}"; fi
rm -rf "$1"
prefix=$(realpath -m "$1")
# Root's tests run the server as `nobody`, who may not be able to enter the checkout.
if [ "$(id -u)" = 0 ] && ! setpriv --reuid=nobody --clear-groups --regid="$(id -g nobody)" test -x "$(dirname "$prefix")"; then
  shared=$(mktemp --directory /var/tmp/baton-postgres-XXXXXX)
  chmod 755 "$shared"
  ln -s "$shared/env" "$prefix"
  prefix=$shared/env
fi
# Copies, since links into a private package cache would be closed to that user too.
umask 022
micromamba create --quiet --yes --always-copy --prefix "$prefix" -c conda-forge postgresql=18.6
