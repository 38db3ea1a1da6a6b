// The round, the headline figures and the charts.

import { chart } from "./chart.js";
import { badge, byId, empty, html, update } from "./elements.js";
import { count, duration, plural, score, short, size } from "./units.js";

const withFigure = (status, key) => status.history.filter((record) => record[key] != null);

function jobState(status) {
  if (status.done) return badge("done", "good");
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
    status.waiting_for && html("p", {}, status.waiting_for));
}

function figures(status) {
  const scored = withFigure(status, "score").at(-1);
  const last = status.history.at(-1);
  const trial = status.releases.findLast((release) => release.state === "trial");
  const current = status.releases.findLast((release) => release.state === "current");
  const released = current ? `from round ${count(current.round)}` : "none yet";
  const took = last && (last.seconds < 120 ? short(last.seconds, " s") : duration(last.seconds));
  return [
    ["Devices present", `${count(status.present)} of ${count(status.devices.length)}`,
      status.done ? "the job is done" : `${count(status.needed)} needed`],
    [`Validation ${status.metric ?? "score"}`, score(scored?.score, status.metric),
      scored ? `at round ${count(scored.round)}` : "not measured"],
    ["Current release", count(current?.number),
      trial ? `release ${trial.number} is on trial` : released],
    ["Last round", last && size(last.up_bytes + last.down_bytes),
      last ? `${plural(last.devices, "update")} in ${took}` : "none yet"],
  ];
}

function showChart(id, title, status, options) {
  const section = byId(id);
  const { lines } = options;
  const style = getComputedStyle(section);
  const width = Math.max(200, section.clientWidth - 2 * parseFloat(style.paddingLeft));
  const keys = lines.map(({ name }, index) => html("span", { class: `key line-${index}` }, name));
  const drawable = withFigure(status, lines[0].key).length > 0;
  update(section,
    html("div", { class: "heading" },
      html("h2", {}, title),
      drawable && lines.length > 1 && html("span", {}, ...keys)),
    drawable ? chart({ title, history: status.history, width, ...options }) : empty("Nothing yet."));
}

function showCharts(status) {
  const scoreless = !withFigure(status, "score").length && withFigure(status, "loss").length;
  const [name, key, metric] = scoreless
    ? ["Training loss", "loss", "loss"]
    : [`Validation ${status.metric ?? "score"}`, "score", status.metric];
  showChart("score", `${name} by round`, status, {
    lines: [{ name, key }],
    show: (value) => score(value, metric),
  });
  showChart("bytes", "Bytes by round", status, {
    lines: [{ name: "From devices", key: "up_bytes" }, { name: "To devices", key: "down_bytes" }],
    show: size,
    fromZero: true,
  });
}

export function showOverview(status) {
  update(byId("fleet"), status.fleet);
  showRound(status);
  update(byId("figures"), ...figures(status).map(([title, value, note]) =>
    html("div", {}, html("dt", {}, title), html("dd", {}, value || "–"), html("dd", {}, note))));
  showCharts(status);
  const dropped = Object.entries(status.dropped).map(([cause, n]) => `${count(n)} ${cause}`);
  update(byId("details"),
    dropped.length && html("p", {}, `Messages dropped since the last start: ${dropped.join(", ")}`),
    html("p", {}, "Weights, SHA-256: ", html("code", {}, status.weights_sha256)));
}
