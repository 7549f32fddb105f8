"""The baseline of `benchmarks.overhead`: a grpc.aio server that does nothing but answer.

It prints its port, and serves until its standard input closes.
"""

import asyncio
import sys

import grpc
import uvloop

from baton.v1 import scheduler_pb2 as pb
from baton.v1 import scheduler_pb2_grpc


class Bare(scheduler_pb2_grpc.SchedulerServiceServicer):
    async def Cancel(self, request, context):
        return pb.CancelResponse()


async def serve() -> None:
    server = grpc.aio.server()
    scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(Bare(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


if __name__ == "__main__":
    uvloop.run(serve())
