// Neurons × tokens. The image is made once for each set of values; the cursor is an element laid over it.

function heatmapPart(panel) {
  const [canvas, image] = [h("canvas", { role: "img", ariaLabel: "neurons by tokens" }), h("canvas")];
  const [line, tip] = [h("div.cursor"), h("div.tip", { hidden: true })];
  const plot = h("div.plot.heatmap", {}, canvas, line, tip);
  let box, order, colours, limits, painted;

  function paint() {
    const { view, shown, tokens } = panel;
    const key = view.stats[panel.sort];
    order = range(view.neurons);
    if (key) order.sort((a, b) => key[b] - key[a]);
    let [low, high] = [Infinity, -Infinity];
    for (const value of shown) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
    // Signed values are scaled to their 99.5th percentile, so that one outlier does not blank the rest.
    const sample = Float32Array.from(range(Math.min(shown.length, 8191)), (i) => Math.abs(shown[(i * 7919) % shown.length])).sort();
    const reach = (!panel.difference && sample[Math.floor(sample.length * 0.995)]) || Math.max(-low, high) || 1;
    const diverging = low < 0 || panel.difference;
    limits = diverging ? [-reach, reach] : [low, high > low ? high : low + 1];
    colours = palette(RAMPS[diverging ? (panel.frame.dark ? "signedDark" : "signed") : "positive"]);
    const pixels = new ImageData(tokens.length, view.neurons);
    const [words, scale] = [new Uint32Array(pixels.data.buffer), 255 / (limits[1] - limits[0])];
    order.forEach((neuron, row) => {
      for (let t = 0; t < tokens.length; t++) {
        words[row * tokens.length + t] = colours[clamp(Math.round((shown[t * view.neurons + neuron] - limits[0]) * scale), 0, 255)];
      }
    });
    Object.assign(image, { width: pixels.width, height: pixels.height }).getContext("2d").putImageData(pixels, 0, 0);
  }

  function drawColourBar({ pen, write }) {
    const bar = Object.assign(h("canvas"), { width: 1, height: 256 });
    bar.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(colours.slice().reverse().buffer), 1), 0, 0);
    pen.drawImage(bar, box.x + box.w + 8, box.y, 9, box.h);
    for (const share of [0, 0.5, 1]) {
      const value = limits[1] + share * (limits[0] - limits[1]);
      write(String(Number(value.toPrecision(2))), box.x + box.w + 21, box.y + 5 + share * (box.h - 10), "left");
    }
  }

  function drawAxes({ pen, write, height }) {
    const { zoom, tokens, view, sort } = panel;
    const across = zoom.token[1] - zoom.token[0];
    const key = view.stats[sort];
    const y = (row) => box.y + ((row + 0.5 - zoom.row[0]) / (zoom.row[1] - zoom.row[0])) * box.h;
    const rows = [0.02, 0.25, 0.5, 0.75, 0.98].map((share) => Math.floor(zoom.row[0] + share * (zoom.row[1] - zoom.row[0])));
    for (const row of new Set(rows)) write(key ? number(key[order[row]], 2) : String(row), box.x - 9, y(row), "right");
    write(key ? `neurons, by ${sort}` : "neuron", 7, box.y + box.h / 2, "center", -Math.PI / 2);
    if (box.w / across >= 11) {
      for (let t = zoom.token[0]; t < zoom.token[1]; t++) {
        write(printable(tokens[t]).trim().slice(0, 8), panel.x(box, t) + 2, box.y + box.h + 6, "right", -Math.PI / (box.w / across < 16 ? 2 : 3));
      }
    } else {
      for (const t of ticks(zoom.token[0], zoom.token[1] - 1, 5, 1)) write(String(t), panel.x(box, t), box.y + box.h + 9);
      write("token", box.x + box.w / 2, height - 22);
    }
    panel.picked.forEach((neuron, i) => {
      const row = order.indexOf(neuron);
      if (row < zoom.row[0] || row >= zoom.row[1]) return;
      pen.fillStyle = SERIES[i % SERIES.length];
      pen.fillRect(box.x - 7, y(row) - 2, 7, 4);
      pen.fillRect(box.x + box.w, y(row) - 2, 5, 4);
    });
  }

  function draw() {
    const wanted = [panel.shown, panel.sort, panel.frame.dark];
    if (wanted.some((part, i) => part !== painted?.[i])) paint();
    painted = wanted;
    const sheet = surface(canvas, 340, { ...MARGIN, bottom: 54 });
    const { token, row } = panel.zoom;
    box = sheet.box;
    sheet.pen.imageSmoothingEnabled = false;
    sheet.pen.drawImage(image, token[0], row[0], token[1] - token[0], row[1] - row[0], box.x, box.y, box.w, box.h);
    drawColourBar(sheet);
    drawAxes(sheet);
    plot.dataset.box = JSON.stringify(box);
  }

  /** The token and the row under the pointer. */
  function under(event) {
    const { left, top } = canvas.getBoundingClientRect();
    const shares = { token: (event.clientX - left - box.x) / box.w, row: (event.clientY - top - box.y) / box.h };
    const index = (axis) => {
      const [low, high] = panel.zoom[axis];
      return clamp(Math.floor(low + shares[axis] * (high - low)), low, high - 1);
    };
    return { token: index("token"), row: index("row"), inside: Object.values(shares).every((share) => share >= 0 && share <= 1) };
  }

  let pressedAt = null;
  let dragged = false;
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !under(event).inside) return;
    canvas.setPointerCapture(event.pointerId);
    pressedAt = event.clientX;
    dragged = false;
    panel.moveTo(under(event).token);
  });
  canvas.addEventListener("pointermove", (event) => {
    const { token, row, inside } = under(event);
    if (pressedAt !== null) {
      dragged ||= Math.abs(event.clientX - pressedAt) >= 4;
      panel.moveTo(token);
    }
    tip.hidden = !inside;
    tip.textContent = `neuron ${order[row]} · ${printable(panel.tokens[token]).trim()} (${token}) · ${number(panel.value(token, order[row]))}`;
    const flip = event.offsetX > box.w / 2;
    tip.style.cssText = `left: ${event.offsetX + (flip ? -12 : 12)}px; top: ${event.offsetY + 14}px; translate: ${flip ? "-100%" : 0}`;
  });
  canvas.addEventListener("pointerup", (event) => {
    if (pressedAt !== null && !dragged) panel.pick(order[under(event).row], event.shiftKey);
    pressedAt = null;
  });
  canvas.addEventListener("pointercancel", () => (pressedAt = null)); // a touch that became a scroll
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey && !event.shiftKey) return; // a bare wheel scrolls the page
    event.preventDefault();
    const axis = event.shiftKey ? "token" : "row";
    panel.zoomBy(axis, (event.deltaY || event.deltaX) < 0 ? 0.7 : 1 / 0.7, under(event)[axis]);
  });

  const centre = (axis) => (axis === "token" ? panel.cursor : panel.picked.length ? order.indexOf(panel.picked.at(-1)) : null);
  const buttons = (axis, label) => [
    ` ${label} `,
    ...[["+", 0.5, "in"], ["−", 2, "out"]].map(([sign, factor, way]) =>
      h("button", { ariaLabel: `zoom ${way} on ${label}`, onclick: () => panel.zoomBy(axis, factor, centre(axis)) }, sign),
    ),
  ];
  const hint = h("span.hint", {}, "click a neuron, shift-click for more · drag to scrub · ctrl or shift + wheel to zoom");
  const node = h("section", {}, plot, h("div.row", {}, ...buttons("row", "neurons"), ...buttons("token", "tokens"), hint));
  return { node, draw, move: () => panel.place(line, box) };
}
