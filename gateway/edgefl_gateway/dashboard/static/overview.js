// The round, and the headline figures and charts, which the gateway draws.

import { badge, byId, html, prose, update } from "./elements.js";
import { count } from "./units.js";

function jobState(status) {
  if (status.problem) return badge(status.done ? "done" : "held up", "bad");
  if (status.done) return status.refusal ? badge("done, last model refused", "warn") : badge("done", "good");
  if (!status.running) return badge("not running", "bad");
  return status.paused ? badge("paused", "warn") : badge("running", "busy");
}

function showRound(status) {
  const end = status.continuous ? "" : ` of ${count(status.rounds)}`;
  const job = `Job ${status.job}${status.continuous ? ", continuous" : ""}`;
  const progress = { value: status.round, max: status.rounds, "aria-label": "Rounds committed" };
  update(byId("round"),
    html("div", { class: "heading" },
      html("h2", {}, `Round ${count(status.round)}${end}`,
        status.round > 0 && html("small", {}, " committed")),
      html("span", { class: "job" }, job, jobState(status))),
    !status.continuous && html("progress", progress),
    status.waiting_for && html("p", {}, ...prose(status.waiting_for)));
}

// Unlike fetch, this parses the answer without a sink that the page's Trusted Types rule forbids.
export const fetchOverview = (timeout) => new Promise((resolve, reject) => {
  const width = Math.round(byId("score").firstElementChild.clientWidth);
  const request = Object.assign(new XMLHttpRequest(), { responseType: "document", timeout });
  request.onloadend = () => (request.response && request.status === 200
    ? resolve(update(byId("overview"), ...request.response.body.childNodes))
    : reject(new Error(request.statusText)));
  request.open("GET", `overview.html?width=${width}`);
  request.send();
});

export function showSummary(status) {
  update(byId("fleet"), status.fleet);
  showRound(status);
  const dropped = Object.entries(status.dropped).map(([cause, n]) => `${count(n)} ${cause}`);
  update(byId("details"),
    dropped.length && html("p", {}, `Messages dropped since the last start: ${dropped.join(", ")}`),
    html("p", {}, "Weights, SHA-256: ", html("code", {}, status.weights_sha256)));
}
