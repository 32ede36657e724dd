// Runs inside workerd. It passes what the runtime gives a Worker on to the Python one, which has
// to run in Node: workerd can start Python only by downloading it.

async function ask(env, method, argument) {
  const reply = await env.PYTHON.fetch(`http://python/${method}`, {
    method: "POST",
    body: JSON.stringify(argument),
  });
  return reply.json();
}

// Python's calls, such as `ack()`, are made again on the real objects.
async function replay({ calls, error }, targets) {
  for (const [place, method, ...values] of calls) await targets[place][method](...values);
  if (error) throw new Error(error);
}

export default {
  async scheduled(controller, env) {
    const { cron, scheduledTime } = controller;
    await replay(await ask(env, "scheduled", { cron, scheduledTime }), [controller]);
  },
  async queue(batch, env) {
    const messages = batch.messages.map(({ id, body, attempts }) => ({ id, body, attempts }));
    await replay(await ask(env, "queue", { queue: batch.queue, messages }), batch.messages);
  },
  async email(message, env) {
    const bytes = [...new Uint8Array(await new Response(message.raw).arrayBuffer())];
    await replay(await ask(env, "email", { from: message.from, to: message.to, bytes }), [message]);
  },
  async tail(events, env) {
    await replay(await ask(env, "tail", events), []);
  },
};
