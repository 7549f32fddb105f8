#!/usr/bin/env bash
# Installs what the Go, Node and C++ examples are built with, and buf. Usage: languages.sh FOLDER
set -euo pipefail
for program in apt-get npm; do
  command -v $program >/dev/null || { echo "the examples' tools need $program" >&2; exit 1; }
done
mkdir -p "$1"
folder=$(realpath "$1")

# The Debian release pins the versions. gRPC's default, golang-protobuf 1.3, cannot run the code
# that protoc-gen-go writes.
packages=(
  protobuf-compiler
  golang-go protoc-gen-go protoc-gen-go-grpc
  golang-github-golang-protobuf-1-5-dev golang-google-protobuf-dev golang-google-grpc-dev
  g++ pkg-config protobuf-compiler-grpc libgrpc++-dev libprotobuf-dev
)
installed=$(dpkg-query --show --showformat '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null || true)
if [ "$(grep -cx installed <<<"$installed")" -ne ${#packages[@]} ]; then
  apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  [ "$(id -u)" -eq 0 ] || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install --no-install-recommends "${packages[@]}" >/dev/null
fi

cp examples/node/package.json examples/node/package-lock.json "$folder"
(cd "$folder" && npm ci --no-audit --no-fund --ignore-scripts --loglevel error)
