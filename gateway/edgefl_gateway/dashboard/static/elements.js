// Every string enters the page as a text node, so no device can send markup.

export function html(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

export const byId = (id) => document.getElementById(id);

export const badge = (words, tone = "") => html("span", { class: `badge ${tone}` }, words);

// Messages are written for a terminal, with commands between backticks.
export const prose = (words) =>
  words.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

export const empty = (words) => html("p", { class: "empty" }, ...prose(words));

// Touches only what differs, so that focus, selected text and tooltips survive an update.
export function update(parent, ...children) {
  const old = [...parent.childNodes];
  const wanted = children.filter(Boolean).map((c) => (typeof c === "string" ? new Text(c) : c));
  wanted.forEach((node, index) => {
    const was = old[index];
    if (!was) parent.append(node);
    else if (was.isEqualNode(node)) return;
    else if (was.cloneNode().isEqualNode(node.cloneNode())) update(was, ...node.childNodes);
    else was.replaceWith(node);
  });
  old.slice(wanted.length).forEach((node) => node.remove());
}

// A column is [title, record => content, class]. Notes go on a line under their record.
export function table(columns, records, notesOf) {
  const titles = columns.map(([title, , kind = ""]) => html("th", { class: kind }, title));
  const group = (record) => {
    const cells = columns.map(([title, show, kind = ""]) =>
      html("td", { class: kind, "data-title": title }, show(record)));
    const notes = notesOf(record).filter(Boolean);
    const under = notes.length && html("td", { colspan: columns.length }, ...notes);
    return html("tbody", {}, html("tr", {}, ...cells), under && html("tr", { class: "notes" }, under));
  };
  return html("table", {}, html("thead", {}, html("tr", {}, ...titles)), ...records.map(group));
}
