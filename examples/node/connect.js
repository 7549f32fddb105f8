// Joins the messages that buf generates to grpc-js.

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import grpc from "@grpc/grpc-js";

export const scheduler = process.env.BATON_SCHEDULER ?? "127.0.0.1:50051";

const options = {
  "grpc.max_receive_message_length": 64 * 2 ** 20, // as the scheduler: a prompt is one message
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
};

export function connect(service) {
  const methods = service.methods.map(({ name, localName, methodKind, input, output }) => [
    localName,
    {
      path: `/${service.typeName}/${name}`,
      requestStream: ["client_streaming", "bidi_streaming"].includes(methodKind),
      responseStream: ["server_streaming", "bidi_streaming"].includes(methodKind),
      requestSerialize: (fields) => Buffer.from(toBinary(input, create(input, fields))),
      responseDeserialize: (bytes) => fromBinary(output, bytes),
    },
  ]);
  const Client = grpc.makeGenericClientConstructor(Object.fromEntries(methods), service.typeName);
  return new Client(scheduler, grpc.credentials.createInsecure(), options);
}
