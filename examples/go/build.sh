#!/usr/bin/env bash
# Generates the stubs and builds build/client, on Debian's Go libraries. Flags go to go build.
set -euo pipefail
cd "$(dirname "$0")"

mkdir -p build/src
protoc -I ../../protos --go_out=build/src --go-grpc_out=build/src ../../protos/baton/v1/*.proto
GO111MODULE=off GOPATH="$PWD/build:/usr/share/gocode" go build "$@" -o build/client client.go
