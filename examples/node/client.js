// Streams an answer, and resumes it if the scheduler goes away.
// Usage: node client.js PRIORITY MAX_TOKENS PROMPT

import { setTimeout as sleep } from "node:timers/promises";
import grpc from "@grpc/grpc-js";
import { connect } from "./connect.js";
import { SchedulerService } from "./gen/baton/v1/scheduler_pb.js";

const RETRIES = 120;
const RETRY_MS = 500;
const PASSING = [grpc.status.UNAVAILABLE, grpc.status.RESOURCE_EXHAUSTED];

async function generate(client, request) {
  const received = { tokenIds: [], textBytes: 0n, weights: "" };
  for (let retries = 0; ; retries++) {
    try {
      for await (const response of client.generate(request)) {
        if (response.requestId) {
          // It has been accepted. From now on, sending it again resumes it.
          request.requestId = response.requestId;
          request.sampling.seed = response.seed;
          request.resume = received;
          retries = 0;
        }
        received.tokenIds = received.tokenIds.concat(response.tokenIds);
        received.textBytes += BigInt(Buffer.byteLength(response.text));
        received.weights ||= response.weights;
        process.stdout.write(response.text);
        if (response.finishReason) return response.usage;
      }
      throw new Error("the stream ended before the answer did");
    } catch (error) {
      if (!request.resume || !PASSING.includes(error.code) || retries === RETRIES) throw error;
      if (retries === 0) console.error(`resuming after ${received.tokenIds.length} tokens`);
      await sleep(RETRY_MS);
    }
  }
}

const [priority, maxTokens, prompt, ...rest] = process.argv.slice(2);
if (!prompt || rest.length || ![priority, maxTokens].every((text) => /^-?\d{1,9}$/.test(text))) {
  console.error("usage: node client.js PRIORITY MAX_TOKENS PROMPT");
  process.exit(2);
}

const client = connect(SchedulerService);
try {
  const sampling = { maxTokens: Number(maxTokens) };
  const usage = await generate(client, { prompt, priority: Number(priority), sampling });
  console.log();
  console.error(`${usage.outputTokens} tokens, preempted ${usage.preemptions} times`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
