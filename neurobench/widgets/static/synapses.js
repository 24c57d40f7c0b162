// The explorer's synapse view: at the cursor, each key's pool beside its attention with and without fatigue.

const SYNAPSE_SIGNALS = ["rrp", "release", "attention", "attention_rested"];

/** Bars over the keys that a query sees. Each of `series` is {values, colour, from, width}, in shares of a key's place. */
function keyBars(canvas, labels, series, top, yLabel) {
  const { pen, box, ink, write, height } = surface(canvas, 170, { left: 46, right: 8, top: 8, bottom: 58 });
  const [place, y] = [box.w / labels.length, (value) => box.y + box.h * (1 - value / top)];
  for (const tick of ticks(0, top, 4)) {
    Object.assign(pen, { fillStyle: ink, globalAlpha: 0.15 });
    pen.fillRect(box.x, Math.round(y(tick)), box.w, 1);
    pen.globalAlpha = 1;
    write(number(tick), box.x - 5, y(tick), "right");
  }
  for (const { values, colour, from, width } of series) {
    pen.fillStyle = colour;
    values.forEach((value, i) => pen.fillRect(box.x + (i + from) * place, y(value), Math.max(width * place, 0.7), y(0) - y(value)));
  }
  const every = Math.ceil(10 / place);
  labels.forEach((label, i) => i % every || write(label.slice(0, 8), box.x + (i + 0.5) * place, y(0) + 4, "right", -Math.PI / 2));
  write("key", box.x + box.w / 2, height - 6);
  write(yLabel, 7, box.y + box.h / 2, "center", -Math.PI / 2);
}

/** Every pool at every query; returns the box that they are in. */
function poolMap(canvas, panel, at, lags) {
  const { pen, box, write, height } = surface(canvas, 170);
  const [[low, high], colours, count] = [panel.zoom.token, palette(RAMPS.positive), panel.tokens.length];
  const image = new ImageData(high - low, count);
  const pixels = new Uint32Array(image.data.buffer);
  for (let query = low; query < high; query++) {
    for (let key = Math.max(0, query - lags + 1); key <= query; key++) pixels[key * image.width + query - low] = colours[Math.round(255 * at("rrp", query, key))];
  }
  const sheet = Object.assign(h("canvas"), { width: image.width, height: count });
  sheet.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(sheet, box.x, box.y, box.w, box.h);
  const ramp = pen.createLinearGradient(0, box.y + box.h, 0, box.y);
  RAMPS.positive.forEach((colour, i, all) => ramp.addColorStop(i / (all.length - 1), `rgb(${colour})`));
  pen.fillStyle = ramp;
  pen.fillRect(box.x + box.w + 8, box.y, 8, box.h);
  write("full", box.x + box.w + 20, box.y + 5, "left");
  write("empty", box.x + box.w + 20, box.y + box.h - 5, "left");
  for (const tick of ticks(low, high - 1, 5, 1)) write(String(tick), panel.x(box, tick), box.y + box.h + 9);
  for (const tick of ticks(0, count - 1, 4, 1)) write(String(tick), box.x - 5, box.y + ((tick + 0.5) / count) * box.h, "right");
  write("query", box.x + box.w / 2, height - 8);
  write("key", 7, box.y + box.h / 2, "center", -Math.PI / 2);
  return box;
}

function synapsesPart(panel) {
  const { model, frame } = panel;
  const [pools, weights, map] = ["pools", "attention", "pools over time"].map((ariaLabel) => h("canvas", { role: "img", ariaLabel }));
  const [line, readout, menu] = [h("div.cursor"), h("output.hint.strongest"), h("select", { ariaLabel: "head" })];
  menu.addEventListener("change", () => frame.send({ head: menu.selectedIndex }));
  const chart = (canvas, ...names) => h("div", {}, h("div.plot", {}, canvas), h("div.row.legend", {}, ...names.map(([name, colour]) => h("span", {}, swatch(colour), name))));
  const [POOL, RELEASED, TIRED, RESTED] = [SERIES[2], SERIES[4], SERIES[5], SERIES[0]];
  const charts = h("div.charts", {}, chart(pools, ["ready pool", POOL], ["released now", RELEASED]), chart(weights, ["with fatigue", TIRED], ["without", RESTED]));
  const body = h("div", {}, charts, h("div.plot.heatmap", {}, map, line));
  const node = titled("Synapses", h("div.row", {}, h("label", {}, "head", menu), readout), body);
  let at, lags, box;
  map.addEventListener("click", ({ offsetX }) => {
    const [low, high] = panel.zoom.token;
    panel.moveTo(clamp(Math.floor(low + ((offsetX - box.x) / box.w) * (high - low)), low, high - 1));
  });

  function draw() {
    if (!panel.view) return;
    const { layers, heads, data } = model.get("synapses");
    const values = floats(decoded(data[`${panel.view.layer}/${model.get("head")}`]));
    fillMenu(menu, range(heads), model.get("head"));
    body.hidden = !values;
    menu.parentElement.hidden = !layers.includes(panel.view.layer);
    if (menu.parentElement.hidden) return (readout.textContent = elsewhere("synapses", panel.view.layer, layers));
    if (!values) return (readout.textContent = "this layer and head are not at hand");
    lags = values.length / SYNAPSE_SIGNALS.length / panel.tokens.length;
    at = (name, query, key) => values[(SYNAPSE_SIGNALS.indexOf(name) * panel.tokens.length + query) * lags + query - key];
    box = poolMap(map, panel, at, lags);
  }

  function move() {
    if (body.hidden || !at) return;
    const first = Math.max(0, panel.cursor - lags + 1); // places stay put until the window moves
    const keys = range(panel.cursor - first + 1).map((i) => first + i);
    const labels = range(lags).map((i) => (first + i <= panel.cursor ? printable(panel.tokens[first + i]).trim() : ""));
    const [pool, released, tired, rested] = SYNAPSE_SIGNALS.map((name) => keys.map((key) => at(name, panel.cursor, key)));
    const bars = (values, colour, from, width) => ({ values, colour, from, width });
    keyBars(pools, labels, [bars(pool, POOL, 0.1, 0.8), bars(released, RELEASED, 0.1, 0.8)], 1, "share of a full pool");
    keyBars(weights, labels, [bars(tired, TIRED, 0.1, 0.4), bars(rested, RESTED, 0.5, 0.4)], Math.max(...tired, ...rested), "attention");
    const best = rested.indexOf(Math.max(...rested));
    readout.textContent = `best-matching key ${keys[best]} “${labels[best]}”: pool ${number(pool[best])}, attention ${number(tired[best])}, without fatigue ${number(rested[best])}`;
    panel.place(line, box);
  }

  frame.watch(["head", "synapses"], () => panel.view && (draw(), move()));
  return { node, draw, move };
}

PARTS.top.synapses = synapsesPart;
