// The explorer's expert view: the prompt coloured by expert, the family tree, and a map of router embeddings.

const expertColour = (id) => SERIES[id] ?? `hsl(${(id * 137.5) % 360} 55% 55%)`;
const EXPERT_COLUMNS = ["load", "energy", "health", "neuroscore"];

/** Ids in the order of the tree's rows: each expert, then its children, the youngest nearest. */
function treeOrder(family, parent = null) {
  const children = range(family.length).filter((id) => family[id].parent === parent);
  return (parent === null ? children : children.reverse()).flatMap((id) => [id, ...treeOrder(family, id)]);
}

function stroke(pen, dashes, ...points) {
  pen.setLineDash(dashes);
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.stroke();
}

/** Both drawings return where each expert is, as {id, x, y}; `ink(pen, id)` takes up an expert's colour. */
function drawTree(canvas, { family, step }, ink) {
  const order = treeOrder(family);
  const { pen, box, write, height } = surface(canvas, clamp(16 * order.length + 40, 190, 640), { ...MARGIN, right: 16 });
  const x = (at) => box.x + (at / Math.max(step, 1)) * box.w;
  const y = (id) => box.y + ((order.indexOf(id) + 0.5) / order.length) * box.h;
  for (const tick of ticks(0, step, 5, 1)) write(String(tick), x(tick), box.y + box.h + 9);
  write("step", box.x + box.w / 2, height - 8);
  write("expert", 7, box.y + box.h / 2, "center", -Math.PI / 2);
  return family.map(({ parent, born, died, fate, heir }, id) => {
    const end = Math.max(x(died ?? step), x(born) + 3);
    ink(pen, id);
    pen.lineWidth = 3;
    stroke(pen, [], ...(parent === null ? [] : [[x(born), y(parent)]]), [x(born), y(id)], [end, y(id)]);
    pen.lineWidth = 1.3;
    if (fate === "merge") stroke(pen, [4, 3], [end, y(id)], [Math.min(end + 14, x(step)), y(heir)]);
    if (fate === "reset") for (const side of [-5, 5]) stroke(pen, [], [end - 5, y(id) - side], [end + 5, y(id) + side]);
    if (box.h / order.length >= 10) write(String(id), box.x - 6, y(id), "right");
    return { id, y: y(id) };
  });
}

function drawMap(canvas, { living }, ink) {
  const { pen, box, write, height } = surface(canvas, 190, { left: 40, right: 24, top: 18, bottom: 36 });
  const reach = (axis) => Math.max(...living.map(({ place }) => Math.abs(place[axis])), 1e-6);
  const scale = Math.min(box.w / reach(0), box.h / reach(1)) / 2;
  const heaviest = Math.max(...living.map(({ load }) => load), 1e-6);
  write("first principal component", box.x + box.w / 2, height - 8);
  write("second", 7, box.y + box.h / 2, "center", -Math.PI / 2);
  const labels = [];
  return living.map(({ id, place, load }) => {
    const [x, y, radius] = [box.x + box.w / 2 + scale * place[0], box.y + box.h / 2 - scale * place[1], 2 + 9 * Math.sqrt(load / heaviest)];
    ink(pen, id);
    pen.beginPath();
    pen.arc(x, y, radius, 0, 2 * Math.PI);
    pen.fill();
    const label = { x: x + radius + 3, y };
    while (labels.some((other) => Math.abs(other.x - label.x) < 14 && Math.abs(other.y - label.y) < 11)) label.y += 4; // twins
    labels.push(label);
    write(String(id), label.x, label.y, "left");
    return { id, x, y };
  });
}

function expertsPart(panel) {
  const strip = tokenStrip(panel, "div.strip.routed");
  const caption = h("span.hint.gates");
  const table = h("table.runs.experts");
  const charts = Object.entries({ "Family tree": drawTree, "Router embeddings": drawMap }).map(([title, paint]) => {
    const canvas = h("canvas", { role: "img", ariaLabel: title, style: "cursor: pointer" });
    const chart = { canvas, paint, node: titled(title, h("div.plot", {}, canvas)) };
    canvas.addEventListener("click", ({ offsetX, offsetY }) => {
      const distance = ({ x = offsetX, y }) => Math.hypot(x - offsetX, y - offsetY);
      pick(chart.places.reduce((best, place) => (distance(place) < distance(best) ? place : best)).id);
    });
    return chart;
  });
  const hint = "Dashes lead to the expert that one was merged into, and × is a reset. A dot's area follows its load. Click an expert to see it alone.";
  const listing = h("div.scrolls", { style: "max-height: 215px" }, table);
  const body = h("div", {}, strip, caption, h("div.charts", {}, ...charts.map((chart) => chart.node), listing), h("p.hint", {}, hint));
  const absent = h("p.hint.no-experts");
  const node = titled("Experts", absent, body);
  let layer, picked, current;

  function pick(id) {
    picked = picked === id ? undefined : id;
    draw();
    move();
  }

  /** A token is striped from top to bottom, each expert as tall as its gate. */
  function stripes(gates) {
    const total = gates.reduce((sum, [, gate]) => sum + gate, 0);
    let reached = 0;
    const stops = gates.map(([id, gate]) => {
      const colour = (picked ?? id) === id ? `color-mix(in srgb, ${expertColour(id)} 55%, transparent)` : "transparent";
      return `${colour} 0 ${(reached += (100 * gate) / total)}%`;
    });
    return `background: linear-gradient(${stops})`;
  }

  function draw() {
    const { tokens, layers } = panel.model.get("experts");
    if (layer !== layers[panel.view.layer]) [layer, picked] = [layers[panel.view.layer], undefined];
    [body.hidden, absent.hidden] = [!layer, !!layer];
    if (!layer) return (absent.textContent = elsewhere("experts", panel.view.layer, range(layers.length).filter((at) => layers[at])));
    fillStrip(strip, tokens, (t) => stripes(layer.gates[t]));
    const ink = (pen, id) => Object.assign(pen, { fillStyle: expertColour(id), strokeStyle: expertColour(id), globalAlpha: (picked ?? id) === id ? 1 : 0.25 });
    for (const chart of charts) chart.places = chart.paint(chart.canvas, layer, ink);
    const line = (expert) => {
      const cells = [h("td", {}, swatch(expertColour(expert.id)), String(expert.id)), ...EXPERT_COLUMNS.map((name) => h("td", {}, expert[name].toFixed(2)))];
      return h(expert.id === picked ? "tr.selected" : "tr", pressable(`expert ${expert.id}`, () => pick(expert.id)), ...cells);
    };
    fillTable(table, ["expert", ...EXPERT_COLUMNS].map((name) => h("th", {}, name)), layer.living.map(line));
  }

  function move() {
    if (!layer) return;
    current = followCursor(strip, current, panel.cursor);
    caption.textContent = `goes to ${layer.gates[panel.cursor].map(([id, gate]) => `expert ${id} (${gate.toFixed(2)})`).join(", ")}`;
  }

  return { node, draw, move };
}

PARTS.top.experts = expertsPart;
