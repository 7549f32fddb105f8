#!/usr/bin/env bash
# Installs kube-apiserver, etcd, helm and docker-compose into the folder that is given.
set -euo pipefail

if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install kube-apiserver, etcd, helm and docker-compose" >&2
    exit 1
fi

# They are Go programs that need only libc. Their dependencies are a kubelet and the like.
micromamba create --yes --quiet --no-deps --prefix "$(realpath -m "$1")" -c conda-forge \
    kubernetes-server=1.34.3 etcd=3.4.16 kubernetes-helm=4.2.0 docker-compose=5.5.1
