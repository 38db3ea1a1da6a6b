// Each gives "" for a figure that is not known.

const known = (show) => (value, ...rest) => (value == null ? "" : show(value, ...rest));
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const count = known((value, unit = "") => WHOLE.format(value) + unit);

export const short = known((value, unit = "") =>
  (Math.abs(value) >= 100 ? WHOLE.format(value) : +value.toPrecision(3)) + unit);

export const score = known((value) => value.toFixed(4));

export const ago = known((moment, now) => {
  const seconds = Math.max(0, now - moment);
  const units = [[" d", 86400], [" h", 3600], [" min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? [" s", 1];
  return `${count(Math.floor(seconds / length), unit)} ago`;
});
