// Keeps the page up to date, and says so in view when it can't.

import { $, $$, element, itemOf } from "./dom.js";
import { updateFrom } from "./morph.js";
import { latestReader, setEnded } from "./session.js";

const REFRESH_MS = 10_000;
const OLD_MS = 20_000;
const UNATTENDED_MS = 120_000;

const read = latestReader();
const places = new WeakMap();
let answeredAt = Date.now();
let touchedAt = Date.now();
let mustSort = false;

// Where the reader is in a row's lists: the cursors of the pages so far, and the search.
export function placeIn(item) {
  if (!places.has(item)) places.set(item, { runs: [], schedules: [], search: "" });
  return places.get(item);
}

function currentView(sort) {
  const open = $$(".item > details[open]").map(({ parentElement: item }) => {
    const { task, scheduleId } = itemOf(item);
    const { runs, schedules, search } = placeIn(item);
    return { task, schedule_id: scheduleId, runs_before: runs.at(-1), schedules_after: schedules.at(-1), search };
  });
  return { open, shown: sort ? null : $$(".task").map((row) => itemOf(row).task) };
}

function showNotice(headline, detail = "") {
  const { asOf } = $("#clock").dataset;
  const state = asOf ? `This is the last known state, from ${asOf}.` : "How the tasks are doing isn't known.";
  const lines = [element("b", "", headline), ` ${state} `, element("small", "", detail)];
  const notice = $("#notice");
  if (notice.textContent !== `${headline} ${state} ${detail}`) notice.replaceChildren(...lines);
  notice.hidden = false;
  $("main").classList.add("old");
  document.title = "Out of date · cronroute";
}

function errorIn(text) {
  try {
    return JSON.parse(text).error ?? "";
  } catch {
    return "";
  }
}

// Rows keep their places, unless the reader asks for the list anew with `sort`, or has gone.
export async function refresh({ sort = false } = {}) {
  mustSort ||= sort;
  const askedAt = Date.now();
  const body = JSON.stringify(currentView(mustSort || isUnattended()));
  const answer = await read(`refresh${location.search}`, { method: "POST", body });
  if (!answer) return;
  if (answer.status === 401) return showNotice("You aren't signed in.");
  const fresh = new DOMParser().parseFromString(answer.text, "text/html");
  if (answer.status !== 200 || !fresh.getElementById("tasks")) {
    const detail = errorIn(answer.text);
    return showNotice(detail ? "The app answers with an error." : "The app isn't answering.", detail);
  }
  setEnded(false); // another tab may have signed in
  const { outage } = fresh.getElementById("clock").dataset;
  // In an outage, the replica that answered may know less than the page already shows.
  if (!outage || mustSort) updateFrom(fresh, { holdStill: !mustSort });
  mustSort = false;
  if (outage) return showNotice("The store is unavailable.", outage);
  answeredAt = askedAt;
  $("#notice").hidden = true;
  $("main").classList.remove("old");
  document.title = fresh.title;
}

const isListInUse = () =>
  scrollY > 0 || !getSelection().isCollapsed || $("details[open], dialog[open], #tasks:hover, #tasks:focus-within");

// As on a wall screen, where nobody is there to ask for failing tasks to come to the top.
const isUnattended = () => Date.now() - touchedAt > UNATTENDED_MS && !isListInUse();

// The page came with its rows alone. Get the counts, and then put what is failing first.
async function finishOpening() {
  await refresh();
  if ($("#sort:not(.unneeded)") && !isListInUse()) refresh({ sort: true });
}

// A computer that slept, or a tab that was hidden, has old data and no failed request to show it.
function checkAge() {
  if (Date.now() - answeredAt > OLD_MS && $("#notice").hidden) showNotice("Waiting for the app.");
}

if ($("#clock[data-counting]")) finishOpening();
setInterval(() => document.hidden || refresh(), REFRESH_MS);
setInterval(checkAge, 1000);
document.addEventListener("signed-in", () => refresh());
document.addEventListener("visibilitychange", () => {
  checkAge();
  if (!document.hidden) refresh();
});
for (const type of ["pointermove", "pointerdown", "keydown", "wheel"]) {
  addEventListener(type, () => (touchedAt = Date.now()), { passive: true });
}
