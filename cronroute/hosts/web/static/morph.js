// Brings the page up to date by changing only what differs. Elements that stay keep their focus,
// selection and typing, and what the reader is looking at keeps its place on the screen.

import { $$ } from "./dom.js";

const keyOf = (node) => node.dataset?.key;

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

// A child is found again by its key, or else as the next one of its kind that has none.
function morphChildren(old, fresh) {
  const kindOf = (node) => `${node.nodeName} ${keyOf(node) ?? ""}`;
  const spare = new Map();
  for (const child of old.childNodes) {
    if (!spare.has(kindOf(child))) spare.set(kindOf(child), []);
    spare.get(kindOf(child)).push(child);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(kindOf(child))?.shift();
    if (match) morph(match, child);
    return match ?? child;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  // Moving an element loses its focus and selection, so the white space between gives way instead.
  let next = old.firstChild;
  for (const child of wanted) {
    if (child.nodeType === Node.ELEMENT_NODE) {
      while (next?.nodeType === Node.TEXT_NODE) next = next.nextSibling;
    }
    if (child === next) next = next.nextSibling;
    else old.insertBefore(child, next);
  }
}

// What the reader may be looking at, likeliest first, each with its distance from the top.
function landmarks() {
  const candidates = [
    getSelection().isCollapsed ? null : getSelection().anchorNode.parentElement,
    $$("#tasks [data-key]:hover").at(-1),
    document.activeElement.closest("#tasks *"),
    ...$$("#tasks details[open] > summary"),
    ...(scrollY > 0 ? $$("#tasks > *") : []),
  ];
  return candidates
    .filter(Boolean)
    .map((each) => [each, each.getBoundingClientRect()])
    .filter(([, box]) => box.bottom > 0 && box.top < innerHeight)
    .map(([each, box]) => [each, box.top]);
}

export function updateFrom(freshDocument, { holdStill }) {
  const before = holdStill ? landmarks() : [];
  const focused = document.activeElement;
  const itsRow = focused.closest(".item");
  for (const old of $$("[data-live]")) morph(old, freshDocument.getElementById(old.id) ?? old);
  if (document.activeElement !== focused) {
    (focused.isConnected ? focused : itsRow?.querySelector("summary"))?.focus({ preventScroll: true });
  }
  const [landmark, top] = before.find(([each]) => each.isConnected) ?? [];
  if (landmark) scrollBy(0, landmark.getBoundingClientRect().top - top);
}
