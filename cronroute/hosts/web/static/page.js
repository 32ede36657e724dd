// The server renders the page. This refreshes it, fires tasks and explains expressions.
// Text from a reply only ever becomes textContent.

const REFRESH_MS = 10_000;
const $ = (selector) => document.querySelector(selector);
const taskName = (inside) => inside?.closest(".task")?.dataset.name;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function request(url, options) {
  const response = await fetch(url, options);
  if (response.status === 401) location.assign("sign-in");
  return response;
}

// Runs `work` so that each call abandons the one before it, whose answer would be stale.
function latestOnly(work) {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return work(controller.signal);
  };
}

const refresh = latestOnly(async (signal) => {
  let fresh;
  try {
    const response = await request(`./${location.search}`, { signal });
    if (response.ok) fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    if (signal.aborted) return;
  }
  $("#offline").hidden = Boolean(fresh?.getElementById("tasks"));
  if (!$("#offline").hidden) return;
  const open = new Set([...document.querySelectorAll("details[open]")].map(taskName));
  const focused = document.activeElement;
  for (const old of document.querySelectorAll("[data-live]")) {
    old.replaceWith(fresh.getElementById(old.id) ?? old);
  }
  for (const task of document.querySelectorAll(".task")) {
    task.querySelector("details").open = open.has(taskName(task));
    if (taskName(task) === taskName(focused)) {
      task.querySelector(focused.localName)?.focus({ preventScroll: true });
    }
  }
  document.title = fresh.title;
});

async function keepFresh() {
  const isReading = document.activeElement.matches("a") || !getSelection().isCollapsed;
  if (!document.hidden && !isReading) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}
setTimeout(keepFresh, REFRESH_MS);

const queryOf = (form) => new URLSearchParams(new FormData(form));

function onTyping(form, work) {
  let timer;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(work, 120);
  });
}

onTyping($("#search"), () => {
  history.replaceState(null, "", `?${queryOf($("#search"))}`);
  refresh();
});

// The wall time as the server wrote it, whatever the browser's own zone.
function wallTime(iso) {
  const day = new Date(`${iso.slice(0, 10)}T00:00Z`).toUTCString().slice(0, 16);
  return `${day}  ${iso.slice(11, 19)}  ${iso.slice(19)}`;
}

const explain = latestOnly(async (signal) => {
  const query = queryOf($("#explain"));
  const show = (...lines) => $("#explanation").replaceChildren(...lines);
  if (!query.get("cron").trim()) return show(element("p", "muted", "Try */15 9-17 * * MON-FRI"));
  try {
    const answer = await (await request(`explain?${query}`, { signal })).json();
    if (answer.error) return show(element("p", "problem", answer.error));
    const runs = answer.next_runs.map((iso) => element("code", "", wallTime(iso)));
    show(element("p", "", answer.description), ...runs);
  } catch {
    if (!signal.aborted) show(element("p", "problem", "The app isn't answering."));
  }
});
onTyping($("#explain"), explain);
explain();

const dialog = $("#fire");
let firing; // the dialog's present use: an answer to an earlier one mustn't land in it

document.addEventListener("click", ({ target }) => {
  if (target.id === "close") dialog.close();
  if (!target.matches(".fire")) return;
  firing = { name: JSON.parse(taskName(target)) };
  $("#fire-title span").textContent = firing.name;
  $("#fire output").replaceChildren();
  $("#payload").value = "";
  $("#run").disabled = false;
  dialog.showModal();
});

function outcome(run) {
  const detail = run.reason ?? (run.result === null ? "" : JSON.stringify(run.result));
  const badge = element("span", `badge ${run.status}`, run.status);
  return element("p", "outcome", badge, element("b", "", run.task), element("span", "reason", detail));
}

async function fire(name) {
  try {
    const response = await request(`fire?${new URLSearchParams({ task: name })}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRF-Token": $("#csrf")?.value ?? "" },
      body: $("#payload").value,
    });
    const answer = await response.json();
    return answer.error ? [element("p", "problem", answer.error)] : answer.runs.map(outcome);
  } catch {
    return [element("p", "problem", "No answer came. The task may still be running.")];
  }
}

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const mine = firing;
  $("#run").disabled = true;
  $("#fire output").replaceChildren(element("p", "muted", "Running. It goes on if you close this."));
  const lines = await fire(mine.name);
  if (mine === firing) {
    $("#fire output").replaceChildren(...lines);
    $("#run").disabled = false;
  }
  refresh();
});
