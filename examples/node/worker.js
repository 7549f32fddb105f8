// A whole worker, from worker.proto alone. Its model is a hash that writes nonsense syllables.
// Usage: node worker.js

import { createHash, randomUUID } from "node:crypto";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import grpc from "@grpc/grpc-js";
import { connect, scheduler } from "./connect.js";
import { Role } from "./gen/baton/v1/common_pb.js";
import { UpdateKind, WorkerService } from "./gen/baton/v1/worker_pb.js";

const STEP_MS = 2;
const RETRY_MS = 200;
const REFUSALS = ["INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNAUTHENTICATED", "PERMISSION_DENIED"];

const hello = {
  protocolVersion: 1,
  name: `node-${hostname()}-${process.pid}`,
  instance: randomUUID(),
  role: Role.MIXED,
  model: {
    name: "syllables",
    weights: "syllables-1",
    contextTokens: 8192,
    vocabSize: 256,
    blockTokens: 16,
    // The digest of an empty Tokenizer, which says that tokens are the bytes of UTF-8.
    tokenizerDigest: createHash("sha256").digest("hex"),
  },
  budgets: { kvBlocks: 4096, maxSequences: 64, batchTokens: 512 },
  abilities: { chunk: true, pause: true },
};

class Sequence {
  held = 0; // tokens that have KV
  kv = 0; // all of it, in one number
  grant = 0;
  prefilled = false;

  constructor(place) {
    this.place = place;
    this.tokens = [...place.tokenIds];
  }

  computeTo(end) {
    for (; this.held < end; this.held++) this.kv = mix(this.kv ^ this.tokens[this.held]);
  }

  // Appends a token, and says whether it ends the answer.
  sample() {
    const { sampling, promptTokens } = this.place;
    const noise = sampling.temperature > 0 ? Number(BigInt.asUintN(32, sampling.seed)) : 0;
    const letters = "aeiou".includes(String.fromCharCode(this.tokens.at(-1))) ? "bdklmnt  " : "aeiou";
    const token = letters.charCodeAt(mix(this.kv ^ noise) % letters.length);
    this.tokens.push(token);
    this.prefilled = true;
    const full = this.tokens.length - promptTokens >= sampling.maxTokens;
    return full || sampling.stopTokenIds.includes(token);
  }
}

function mix(value) {
  const product = Math.imul(value + 1, 0x9e3779b1);
  return (product ^ (product >>> 15)) >>> 0;
}

// All that one stream's orders have set up. It ends with the stream.
class Epoch {
  sequences = new Map(); // by attempt, which is a BigInt: a Number would round it
  batches = [];
  stepping = false;

  constructor(send) {
    this.send = send;
  }

  apply(orders) {
    const updates = [];
    for (const { order } of orders) {
      const { value } = order;
      if (order.case === "place") {
        this.sequences.set(value.attempt, new Sequence(value));
      } else if (order.case === "batch") {
        this.batches.push(value.chunks.map((chunk) => ({ ...chunk, revoked: false })));
      } else if (order.case === "grants") {
        value.attempts.forEach((attempt, index) => this.grant(attempt, value.positions[index]));
      } else if (order.case === "pause" && this.grant(value, 0)) {
        for (const chunk of this.batches.flat()) chunk.revoked ||= chunk.attempt === value;
        updates.push({ attempt: value, kind: UpdateKind.PAUSED });
      } else if (order.case === "release" && this.sequences.delete(value)) {
        updates.push({ attempt: value, kind: UpdateKind.RELEASED });
      }
    }
    if (updates.length) this.send({ updates });
    if (!this.stepping) this.keepStepping();
  }

  // False: the attempt has ended, and the order crossed the report that says so.
  grant(attempt, position) {
    const sequence = this.sequences.get(attempt);
    if (sequence) sequence.grant = position;
    return Boolean(sequence);
  }

  async keepStepping() {
    this.stepping = true;
    while (this.step()) await sleep(STEP_MS); // meanwhile orders come in, and heartbeats go out
    this.stepping = false;
  }

  step() {
    const startedMs = performance.now();
    const sampling = [...this.sequences.values()].filter((s) => s.prefilled && s.held < s.grant);
    const chunks = this.batches.shift();
    if (!sampling.length && !chunks) return false;

    const step = { decodes: sampling.length, contextTokens: 0n, chunkTokens: 0, chunkPairs: 0 };
    for (const sequence of sampling) {
      sequence.computeTo(sequence.held + 1);
      step.contextTokens += BigInt(sequence.held);
    }
    const batch = chunks && this.prefill(chunks, step, sampling);

    const report = { step, batch, attempts: [], tokenIds: [], updates: [] };
    for (const sequence of sampling) {
      const { attempt } = sequence.place;
      if (sequence.sample()) {
        this.sequences.delete(attempt);
        report.updates.push({ attempt, kind: UpdateKind.FINISHED });
      }
      report.attempts.push(attempt);
      report.tokenIds.push(sequence.tokens.at(-1));
    }
    step.durationMs = performance.now() - startedMs + STEP_MS;
    this.send(report);
    return true;
  }

  // Adds to `sampling` the sequences whose end it reaches.
  prefill(chunks, step, sampling) {
    const done = { computed: [], fresh: [] };
    for (const { attempt, start, end, revoked } of chunks) {
      const sequence = this.sequences.get(attempt);
      const runs = sequence && !revoked && start <= sequence.held && sequence.held < end;
      const fresh = runs ? end - sequence.held : 0;
      if (runs) sequence.computeTo(end);
      if (runs && end === sequence.tokens.length) sampling.push(sequence);
      step.chunkTokens += fresh;
      step.chunkPairs += fresh * (end - fresh / 2);
      done.computed.push(sequence?.held ?? 0);
      done.fresh.push(fresh);
    }
    return done;
  }

  close() {
    this.sequences.clear();
    this.batches = [];
  }
}

let leave = null; // asks to be drained, while attached
let leaving = false;

// One stream. Returns whether to open another.
async function attach(client) {
  const call = client.attach();
  const say = (name, value) => call.write({ message: { case: name, value } });
  const epoch = new Epoch((report) => say("report", report));
  let heartbeat = null;
  say("hello", hello);
  try {
    for await (const { message } of call.iterator({ destroyOnReturn: false })) {
      if (message.case === "tokenizerWanted") say("tokenizer", {});
      if (message.case === "orders") epoch.apply(message.value.orders);
      if (message.case === "drained") return false;
      if (message.case === "welcome") {
        heartbeat = setInterval(() => say("report", {}), message.value.heartbeatMs / 2);
        leave = () => say("leaving", {});
        console.error(`${hello.name} joined the scheduler at ${scheduler}`);
      }
    }
  } catch (error) {
    const code = grpc.status[error.code];
    if (!code || code === "ALREADY_EXISTS" || (!heartbeat && REFUSALS.includes(code))) throw error;
  } finally {
    leave = null;
    clearInterval(heartbeat);
    epoch.close();
    call.on("error", () => {}).cancel();
  }
  return !leaving;
}

process.on("SIGTERM", () => {
  if (leaving || !leave) process.exit(0);
  leaving = true;
  leave();
});

const client = connect(WorkerService);
try {
  while (await attach(client)) await sleep(RETRY_MS);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
