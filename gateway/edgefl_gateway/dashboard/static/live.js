// Asks for the status again and again, and says so when there is no answer.

import { byId, prose, update } from "./elements.js";
import { fetchOverview, showSummary } from "./overview.js";
import { onChoice, showDevices, showReleases } from "./tables.js";

const EVERY_MS = 2000, PATIENCE_MS = 10000;

let latest = null;

class Refusal extends Error {}

async function ask() {
  const response = await fetch("status.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) {
    const isOurs = response.headers.get("Content-Type")?.startsWith("text/plain");
    throw isOurs ? new Refusal((await response.text()).trim()) : new Error(response.statusText);
  }
  // Ages go by the gateway's clock, which stamped the devices' times.
  const now = (Date.parse(response.headers.get("Date")) || Date.now()) / 1000;
  return { status: await response.json(), now, received: new Date() };
}

function redraw() {
  if (!latest) return;
  document.querySelector("main").hidden = false;
  for (const show of [showSummary, showDevices, showReleases]) show(latest.status, latest.now);
}

function showLink(isLive, warning) {
  document.body.classList.toggle("stale", !isLive);
  byId("link").className = `badge ${warning ? "bad" : "good"}`;
  update(byId("link"), isLive ? `Live${warning ? ", with a problem" : ""}` : "Not live");
  byId("alert").hidden = !warning;
  update(byId("alert"), ...prose(warning));
  const state = isLive ? `Round ${latest.status.round}` : "Not live";
  document.title = [state, latest?.status.fleet, "edgefl"].filter(Boolean).join(" · ");
}

async function refresh() {
  try {
    latest = await ask();
    redraw();
    await fetchOverview(PATIENCE_MS);
  } catch (error) {
    const cause = error instanceof Refusal ? error.message : "Lost the gateway. Trying again.";
    const age = latest ? ` This is how things stood at ${latest.received.toLocaleString()}.` : "";
    return showLink(false, cause + age);
  }
  showLink(true, latest.status.problem);
}

async function follow() {
  try {
    if (!latest || !document.hidden) await refresh();
  } finally {
    setTimeout(follow, EVERY_MS);
  }
}

onChoice(redraw);
follow();
