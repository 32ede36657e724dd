// Talks to the app. If the session has ended it asks for the token in place, so nothing is lost.

import { $ } from "./dom.js";

const ANSWER_MS = 8000;
const dialog = $("#session");
const form = $("form", dialog);
let hasEnded = false;

export async function request(url, options) {
  const response = await fetch(url, options);
  if (response.status === 401) setEnded(true);
  return response;
}

// Makes a reader of replies that gives up on a silent server. Each call also abandons the one
// before it, whose answer would be out of date: that one gives null.
export function latestReader() {
  let latest;
  return async (url, options) => {
    latest?.abort();
    const mine = (latest = new AbortController());
    const timer = setTimeout(() => mine.abort(), ANSWER_MS);
    let answer;
    try {
      const response = await request(url, { ...options, signal: mine.signal });
      answer = { status: response.status, text: await response.text() };
    } catch {
      answer = { status: 0, text: "" };
    }
    clearTimeout(timer);
    return mine === latest ? answer : null;
  };
}

export function setEnded(isEnded) {
  hasEnded = isEnded;
  document.body.classList.toggle("signed-out", isEnded);
  if (!isEnded) dialog.close();
  else if (!dialog.open) dialog.showModal();
}

dialog.addEventListener("cancel", (event) => event.preventDefault());
dialog.addEventListener("close", () => setEnded(hasEnded)); // a second Escape can't be prevented

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form));
  const response = await fetch("sign-in", { method: "POST", body, redirect: "manual" }).catch(() => null);
  if (response?.type === "opaqueredirect") {
    form.reset();
    $("output", form).value = "";
    document.dispatchEvent(new Event("signed-in"));
    setEnded(false);
  } else {
    $("output", form).value =
      response?.status === 401 ? "That isn't this app's token." : "The app isn't answering.";
  }
});
