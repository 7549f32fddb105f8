"""The gRPC services: protobuf messages and statuses at the socket."""
