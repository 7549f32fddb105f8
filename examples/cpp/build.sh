#!/usr/bin/env bash
# Generates the stubs and builds build/client.
set -euo pipefail
cd "$(dirname "$0")"

mkdir -p build
protoc -I ../../protos --cpp_out=build --grpc_out=build \
  --plugin=protoc-gen-grpc="$(command -v grpc_cpp_plugin)" baton/v1/{common,scheduler}.proto
read -ra flags < <(pkg-config --cflags --libs grpc++ protobuf)
# The service's stubs share a unit with the client, so that gRPC's headers are compiled once.
"${CXX:-g++}" -std=c++17 -O0 -I build -c -include baton/v1/scheduler.grpc.pb.cc client.cc \
  -o build/client.o "${flags[@]}"
"${CXX:-g++}" -std=c++17 -O0 -I build build/client.o build/baton/v1/{common,scheduler}.pb.cc \
  -o build/client "${flags[@]}"
