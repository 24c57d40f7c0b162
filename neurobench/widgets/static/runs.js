// A table of runs. A heading sorts it, and a click selects a row.

function render({ model, el }) {
  const frame = new Frame(model, el);
  const table = h("table.runs");
  const refresh = model.get("live") ? h("button", { onclick: () => frame.send({ refreshes: model.get("refreshes") + 1 }) }, "Refresh") : null;
  frame.root.append(h("div.scrolls", {}, frame.message, table, refresh));
  let [sortedBy, direction] = ["run", 1];

  function draw() {
    const rows = [...model.get("rows")];
    const columns = [...new Set(rows.flatMap(Object.keys))];
    const missing = (row) => Number((row[sortedBy] ?? null) === null);
    rows.sort((a, b) => missing(a) - missing(b) || direction * ((a[sortedBy] > b[sortedBy]) - (a[sortedBy] < b[sortedBy])));
    const heading = (column) => {
      const sort = () => {
        [sortedBy, direction] = [column, column === sortedBy ? -direction : 1];
        draw();
      };
      return h("th", pressable(`heading ${column}`, sort), column + (column === sortedBy ? (direction > 0 ? " ▴" : " ▾") : ""));
    };
    const cell = (value) => h("td", {}, typeof value === "number" && !Number.isInteger(value) ? value.toFixed(4) : String(value ?? "–"));
    const line = (row) =>
      h(row.run === model.get("selected") ? "tr.selected" : "tr", pressable(`run ${row.run}`, () => frame.send({ selected: row.run })), ...columns.map((column) => cell(row[column])));
    fillTable(table, columns.map(heading), rows.map(line));
    frame.root.dataset.drawn = "runs";
  }

  const stop = frame.start(draw);
  frame.watch(["rows", "selected"], draw);
  return stop;
}
