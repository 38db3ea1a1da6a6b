import { svg } from "./elements.js";
import { count } from "./units.js";

const HEIGHT = 200, LEFT = 56, RIGHT = 16, TOP = 10, BOTTOM = 24;
const MOST_DOTS = 30;

function roundStep(span, steps) {
  const power = 10 ** Math.floor(Math.log10(span / steps));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= steps * 1.001);
}

const multiples = (step, first, last) =>
  Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);

function valueTicks(low, high) {
  const step = roundStep(Math.max(high - low, Math.abs(high) / 100) || 5, 5);
  const last = Math.ceil(high / step - 1e-9);
  const first = Math.floor(low / step + 1e-9);
  if (first < last) return multiples(step, first, last);
  return last ? multiples(step, last - 1, last) : [0, step];
}

// Each line is {name, key}: a key of the rounds' records. It is drawn to the pixel, so that
// its labels are as large on a phone as on a desk.
export function chart({ title, history, lines, show, width, fromZero }) {
  const measured = (key) => history.filter((record) => record[key] != null);
  const values = lines.flatMap(({ key }) => measured(key).map((record) => record[key]));
  const ys = valueTicks(fromZero ? 0 : Math.min(...values), Math.max(...values));
  const first = history[0].round;
  const last = Math.max(history.at(-1).round, first + 1);
  const step = Math.max(1, roundStep(last - first, Math.max(3, width / 70)));
  const xs = multiples(step, Math.ceil(first / step), Math.floor(last / step));

  const across = (x) => LEFT + ((x - first) / (last - first)) * (width - LEFT - RIGHT);
  const down = (y) => TOP + ((ys.at(-1) - y) / (ys.at(-1) - ys[0])) * (HEIGHT - TOP - BOTTOM);
  const label = (x, y, anchor, words) =>
    svg("text", { x, y, dy: ".35em", "text-anchor": anchor }, words);

  const draw = ({ name, key }, index) => {
    const records = measured(key);
    const points = records.map((record) => [across(record.round), down(record[key])]);
    const dots = records.map((record, at) =>
      svg("circle", { cx: points[at][0], cy: points[at][1], r: 3 },
        svg("title", {}, `${name}, round ${count(record.round)}: ${show(record[key])}`)));
    const kind = `line line-${index} ${records.length > MOST_DOTS ? "dense" : ""}`;
    return svg("g", { class: kind }, svg("polyline", { points: points.join(" ") }), ...dots);
  };

  return svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title },
    ...ys.map((y) => svg("path", { class: "grid", d: `M${LEFT} ${down(y)}H${width - RIGHT}` })),
    ...ys.map((y) => label(LEFT - 8, down(y), "end", show(y))),
    ...xs.map((x) => label(across(x), HEIGHT - 8, "middle", count(x))),
    ...lines.map(draw));
}
