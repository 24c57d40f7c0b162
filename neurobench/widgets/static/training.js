// A run in training: its losses, its gradient norms and its half-lives.

function render({ model, el }) {
  const frame = new Frame(model, el);
  const [status, bar] = [h("strong"), h("progress")];
  const charts = ["Loss", "Gradient norm", "Half-lives"].map((title) => {
    const [canvas, legend] = [h("canvas", { role: "img", ariaLabel: title }), h("div.row.legend")];
    return { canvas, legend, node: titled(title, h("div.plot", {}, canvas), legend) };
  });
  frame.root.append(frame.message, h("div.row", {}, status, bar), h("div.charts", {}, ...charts.map((chart) => chart.node)));

  function show({ canvas, legend }, lines, options) {
    lineChart(canvas, lines, { height: 200, margin: { ...MARGIN, right: 14 }, ...options });
    legend.replaceChildren(...lines.map((line) => h("span", {}, swatch(line.colour), line.name)));
  }

  function draw() {
    const { summary = "", step = 0, steps = 1, losses = {}, norms = {}, edges = [], histograms = {}, measured } = model.get("progress");
    const curves = (group) => Object.entries(group).map(([name, [x, y]], i) => ({ name, x, y, colour: SERIES[i % SERIES.length] }));
    const stairs = Object.entries(histograms).map(([name, counts], i) => ({
      name,
      x: edges.flatMap((edge) => [edge, edge]),
      y: [0, ...counts.flatMap((count) => [count, count]), 0],
      colour: i ? SERIES[5] : "#8888",
      fill: !i,
    }));
    status.textContent = summary;
    Object.assign(bar, { max: steps, value: step });
    show(charts[0], curves(losses), { xLabel: "step", yLabel: "nats", logY: true });
    show(charts[1], curves(norms), { xLabel: "step", yLabel: "norm before clipping", logY: true });
    show(charts[2], stairs, { xLabel: "realised half-life (tokens)", yLabel: "neurons", logX: true });
    if (measured) charts[2].legend.append(h("span.hint", {}, measured));
    Object.assign(frame.root.dataset, { drawn: "training", step, histograms: stairs.length });
  }

  const stop = frame.start(draw);
  frame.watch(["progress"], draw);
  return stop;
}
