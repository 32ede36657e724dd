// node driver.mjs PYTHON_MODULES: runs Python in Pyodide, on Miniflare's bindings.
// Each line of input names a function in checks.py, and gets one line of JSON in reply.

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { Log, LogLevel, Miniflare, Response } from "miniflare";
import { loadPyodide } from "pyodide";

const path = (name) => fileURLToPath(new URL(name, import.meta.url));

// On a busy machine, the signal for one of Miniflare's blocking calls can come late, and wake the
// next call before its reply is there. So wait on until the value has really changed.
const waitOnce = Atomics.wait;
Atomics.wait = (array, index, value, timeout) => {
  let outcome;
  do outcome = waitOnce(array, index, value, timeout);
  while (outcome === "ok" && timeout === undefined && Atomics.load(array, index) === value);
  return outcome;
};

// The Workers SDK picks its conversions by these classes' names. They also count what is metered.
const usage = { d1_queries: 0, d1_rows_read: 0, d1_rows_written: 0, kv_reads: 0, kv_writes: 0 };

// Miniflare's proxies are slow, so a measurement leaves out the time spent in them.
function timed(work) {
  const began = performance.now();
  const stop = () => (platform.waited += performance.now() - began);
  const result = work();
  if (result instanceof Promise) return result.finally(stop);
  stop();
  return result;
}

class D1PreparedStatement {
  constructor(real) {
    this.real = real;
  }
  bind(...values) {
    return new D1PreparedStatement(timed(() => this.real.bind(...values)));
  }
}

class D1Database {
  prepare(text) {
    return new D1PreparedStatement(timed(() => real.DB.prepare(text)));
  }
  async batch(statements) {
    usage.d1_queries++;
    const results = await timed(() => real.DB.batch(statements.map((each) => each.real)));
    for (const { meta } of results) {
      usage.d1_rows_read += meta.rows_read;
      usage.d1_rows_written += meta.rows_written;
    }
    return results;
  }
}

class KvNamespace {
  get(key) {
    usage.kv_reads++;
    return real.KV.get(key);
  }
  put(...values) {
    usage.kv_writes++;
    return real.KV.put(...values);
  }
  delete(key) {
    usage.kv_writes++;
    return real.KV.delete(key);
  }
}

class WorkerQueue {
  send(body) {
    return real.JOBS.send(body);
  }
}

const env = { DB: new D1Database(), KV: new KvNamespace(), JOBS: new WorkerQueue() };

// Like the runtime's own objects, it is no plain object, so Pyodide doesn't convert it.
class Native {
  constructor(fields, methods = [], calls = [], place = 0) {
    Object.assign(this, fields);
    for (const name of methods) {
      const value = (...values) => void calls.push([place, name, ...values]);
      Object.defineProperty(this, name, { value });
    }
  }
}

const revive = {
  scheduled: (fields, calls) => new Native(fields, ["noRetry"], calls),
  queue: ({ queue, messages }, calls) =>
    new Native({
      queue,
      messages: messages.map((each, place) => new Native(each, ["ack", "retry"], calls, place)),
    }),
  email: ({ from, to, bytes }, calls) => {
    const chunks = [bytes.slice(0, 50), bytes.slice(50)].map((part) => new Uint8Array(part));
    return new Native({ from, to, raw: ReadableStream.from(chunks) }, ["setReject"], calls);
  },
  tail: (events) => events.map((each) => new Native(each)),
};

async function callPython(request) {
  const method = new URL(request.url).pathname.slice(1);
  const calls = [];
  const error = await harness.invoke(method, revive[method](await request.json(), calls));
  return Response.json({ calls, error });
}

const compatibilityDate = "2026-04-01";
const miniflare = new Miniflare({
  cf: false, // or it downloads a description of this machine's location
  host: "127.0.0.1",
  log: new Log(LogLevel.NONE),
  handleRuntimeStdio: (...streams) => streams.forEach((stream) => stream.pipe(process.stderr)),
  unsafeTriggerHandlers: true,
  workers: [
    {
      name: "bridge",
      modules: true,
      script: readFileSync(path("bridge.mjs"), "utf8"),
      compatibilityDate,
      compatibilityFlags: ["service_binding_extra_handlers"],
      serviceBindings: { PYTHON: callPython },
      d1Databases: ["DB"],
      kvNamespaces: ["KV"],
      queueProducers: { JOBS: "jobs" },
      queueConsumers: { jobs: { maxBatchSize: 10, maxBatchTimeout: 0.05, maxRetries: 2 } },
    },
    {
      name: "api",
      modules: true,
      script: `export default { fetch() { console.log("about to"); throw new Error("it broke") } }`,
      compatibilityDate,
      tails: ["bridge"],
    },
  ],
});
const real = await miniflare.getBindings("bridge");

const platform = {
  env,
  usage,
  waited: 0,
  Native,
  async reset() {
    await real.DB.prepare("DROP TABLE IF EXISTS cronroute").run();
    for (let keys; (keys = (await real.KV.list()).keys).length; ) {
      for (const { name } of keys) await real.KV.delete(name);
    }
  },
  async tick(cron, time) {
    const worker = await miniflare.getWorker("bridge");
    return (await worker.scheduled({ cron, scheduledTime: new Date(time) })).outcome;
  },
  send: (json) => real.JOBS.sendBatch(JSON.parse(json).map((body) => ({ body }))),
  async mail(from, to, body) {
    const url = `http://localhost/cdn-cgi/handler/email?${new URLSearchParams({ from, to })}`;
    return (await miniflare.dispatchFetch(url, { method: "POST", body })).text();
  },
  async request() {
    await (await miniflare.getWorker("api")).fetch("http://api/orders").catch(() => {});
  },
  // While a Worker's modules are imported, its clock reads 0 and it has no entropy.
  atTopLevel(work) {
    const now = Date.now;
    Date.now = () => 0;
    crypto.getRandomValues = () => {
      throw new Error("Random values aren't allowed in a Worker's global scope.");
    };
    try {
      work();
    } finally {
      Date.now = now;
      delete crypto.getRandomValues;
    }
  },
};

const pyodide = await loadPyodide({ stdout: console.error });
for (const [inside, outside] of [
  ["/python_modules", process.argv[2]],
  ["/example", path("../../../examples/cloudflare/src")],
  ["/checks", path(".")],
]) {
  pyodide.mountNodeFS(inside, outside);
  pyodide.runPython(`import sys; sys.path.append("${inside}"); sys.dont_write_bytecode = True`);
}
pyodide.registerJsModule("_platform", platform);
pyodide.registerJsModule("_pyodide_entrypoint_helper", { patchWaitUntil() {} });
pyodide.registerJsModule("_cloudflare_compat_flags", {});

let harness;
try {
  harness = pyodide.pyimport("harness");
  for await (const name of createInterface({ input: process.stdin })) {
    console.log(await harness.run(name));
  }
} finally {
  await miniflare.dispose();
}
process.exit(); // Pyodide leaves the timers of cancelled timeouts running
