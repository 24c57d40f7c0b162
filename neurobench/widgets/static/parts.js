// The explorer's other parts. Each gives a node, `draw` for new data and `move` for a new cursor.

function controlsPart(panel) {
  const { model, frame } = panel;
  const live = model.get("live");
  const prompt = h("textarea", { rows: 2, ariaLabel: "prompt", readOnly: !live, spellcheck: false });
  const submit = () => live && frame.send({ prompt: prompt.value, message: "" });
  prompt.addEventListener("keydown", onEnter(submit));
  let shownPrompt, shownNeurons;
  const menus = ["layer", "signal", "checkpoint", "sort"].map((name) => {
    const menu = h("select", { ariaLabel: name, disabled: !live && name === "checkpoint" });
    menu.addEventListener("change", () => frame.send({ [name]: panel.view.choices[name][menu.selectedIndex] }));
    return [name, menu];
  });
  const pick = () => panel.setPicked(neurons.value.split(/[\s,;]+/).filter(Boolean).map(Number));
  const neurons = h("input", { ariaLabel: "neurons", size: 9, placeholder: "3, 17", onchange: pick, onkeydown: onEnter(pick) });
  const node = h(
    "section",
    {},
    h("div.row", {}, prompt, live ? h("button", { onclick: submit }, "Run") : null),
    h("div.row", {}, h("strong", {}, model.get("title")), ...[...menus, ["neurons", neurons]].map(([name, input]) => h("label", {}, name, input))),
  );
  function draw() {
    if (shownPrompt !== panel.text.prompt) prompt.value = shownPrompt = panel.text.prompt; // a refused prompt stays, to be mended
    for (const [name, menu] of menus) fillMenu(menu, panel.view.choices[name], name === "sort" ? panel.sort : model.get(name));
    if (shownNeurons !== panel.picked.join(", ")) neurons.value = shownNeurons = panel.picked.join(", ");
  }
  return { node, draw };
}

/** Moves a strip's mark from the token `marked` to the one at `cursor`, which it scrolls to and returns. */
function followCursor(strip, marked, cursor) {
  const token = strip.children[cursor];
  marked?.classList.remove("current");
  token.classList.add("current");
  strip.scrollTop = clamp(strip.scrollTop, token.offsetTop + token.offsetHeight - strip.clientHeight + 3, token.offsetTop - 3);
  return token;
}

/** A place for tokens, where a click moves the cursor. */
function tokenStrip(panel, tag) {
  const strip = h(tag, { onclick: ({ target }) => target !== strip && panel.moveTo([...strip.children].indexOf(target)) });
  return strip;
}

/** Tokens that are the same keep their elements, so that a redraw between a press and its release loses no click. */
function fillStrip(strip, tokens, style) {
  const same = strip.children.length === tokens.length && tokens.every((token, t) => strip.children[t].textContent === printable(token));
  if (!same) strip.replaceChildren(...tokens.map((token) => h("span", {}, printable(token))));
  [...strip.children].forEach((span, t) => (span.style.cssText = style(t)));
}

function tokensPart(panel) {
  const strip = tokenStrip(panel, "div.strip");
  const caption = h("span.hint");
  let current;
  function draw() {
    const neuron = panel.picked.at(-1);
    const losses = panel.text.after?.loss ?? panel.text.before.loss;
    const values = panel.tokens.map((_, t) => (neuron === undefined ? losses[t] : panel.value(t, neuron)) ?? 0);
    const largest = Math.max(...values.map(Math.abs)) || 1;
    const shade = (value) => `background: rgb(${value < 0 ? "60 140 220" : "230 110 60"} / ${(0.6 * Math.abs(value)) / largest})`;
    fillStrip(strip, panel.tokens, (t) => shade(values[t]));
    caption.textContent = neuron === undefined ? "shaded by loss" : `shaded by neuron ${neuron}`;
  }
  const move = () => (current = followCursor(strip, current, panel.cursor));
  return { node: h("section", {}, strip, caption), draw, move };
}

function transportPart(panel) {
  const slider = h("input", { type: "range", min: 0, ariaLabel: "cursor", oninput: () => panel.moveTo(slider.valueAsNumber) });
  const [play, readout] = [h("button", { ariaLabel: "play" }, "▶"), h("output.readout")];
  let timer = null;
  const stop = () => {
    clearInterval(timer);
    [timer, play.textContent] = [null, "▶"];
  };
  play.addEventListener("click", () => {
    if (timer) return stop();
    if (panel.cursor === panel.tokens.length - 1) panel.moveTo(0);
    play.textContent = "❚❚";
    timer = setInterval(() => (panel.cursor < panel.tokens.length - 1 ? panel.moveTo(panel.cursor + 1) : stop()), 130);
  });
  panel.frame.cleanups.push(stop);
  function move() {
    const { cursor, text } = panel;
    Object.assign(slider, { max: panel.tokens.length - 1, value: cursor });
    const losses = [text.before, text.after].filter(Boolean).map((pass) => number(pass.loss[cursor]));
    readout.textContent = `token ${cursor} · loss ${losses.join(" → ")}`;
  }
  return { node: h("section.row", {}, play, slider, readout), move };
}

function trajectoriesPart(panel) {
  const [canvas, line, legend] = [h("canvas", { role: "img", ariaLabel: "picked neurons over tokens" }), h("div.cursor"), h("div.row.legend")];
  let box;
  function draw() {
    const x = range(panel.tokens.length);
    const lines = panel.picked.flatMap((neuron, i) => {
      const of = (values) => ({ x, y: x.map((t) => values[t * panel.view.neurons + neuron]), colour: SERIES[i % SERIES.length] });
      return panel.baseline && !panel.difference ? [{ ...of(panel.baseline), dashed: true }, of(panel.shown)] : [of(panel.shown)];
    });
    const xRange = panel.zoom.token.map((edge) => edge - 0.5);
    box = lineChart(canvas, lines, { height: 150, xRange, xLabel: "token", yLabel: (panel.difference ? "change in " : "") + panel.view.signal });
  }
  function move() {
    panel.place(line, box);
    const entry = (neuron, i) =>
      h("span", {}, swatch(SERIES[i % SERIES.length]), `neuron ${neuron}: `, h("output", {}, number(panel.value(panel.cursor, neuron))));
    const note = !panel.picked.length ? "pick a neuron to follow it" : panel.difference ? "after minus before" : panel.baseline ? "dashed: before" : "";
    legend.replaceChildren(...panel.picked.map(entry), h("span.hint", {}, note));
  }
  return { node: h("section", {}, h("div.plot", {}, canvas, line), legend), draw, move };
}

function nextPart(panel) {
  const [title, list] = [h("span"), h("div.next")];
  function move() {
    const { text, cursor, tokens } = panel;
    const percent = (share) => `${(100 * share).toFixed(1)}%`;
    const bar = (kind, share) => h(`div.${kind}`, { style: `width: ${100 * share}%` });
    title.textContent = `After “${printable(tokens[cursor]).trim()}”`;
    const rows = text.candidates[cursor].map((token, i) => {
      const [before, after] = [text.before, text.after].map((pass) => pass?.probability[cursor][i]);
      return h(
        token === tokens[cursor + 1] ? "div.actual" : "div",
        {},
        h("code", {}, printable(token).replaceAll(" ", "·")),
        text.after ? h("div.bars", {}, bar("before", before), bar("bar", after)) : h("div.bars", {}, bar("bar", before)),
        h("output", {}, text.after ? `${percent(before)} → ${percent(after)}` : percent(before)),
      );
    });
    list.replaceChildren(...rows);
  }
  return { node: titled(title, list), move };
}

function interventionPart(panel) {
  const { model, frame } = panel;
  const kind = h("select", { ariaLabel: "intervention" }, ...["zero", "mean", "freeze", "clamp", "patch"].map((name) => h("option", {}, name)));
  const value = h("input", { type: "number", ariaLabel: "clamp to", value: 1, step: 0.1, hidden: true, onkeydown: onEnter(apply) });
  const source = h("input", { ariaLabel: "patch from", placeholder: "another prompt", hidden: true, onkeydown: onEnter(apply) });
  kind.addEventListener("change", () => {
    value.hidden = kind.value !== "clamp";
    source.hidden = kind.value !== "patch";
  });
  const picked = h("option", {}, "the picked neurons");
  const whole = h("option", {}, "the whole layer");
  const scope = h("select", { ariaLabel: "scope", onchange: () => (wantsWhole = whole.selected) }, picked, whole);
  let wantsWhole = false; // even while neurons are picked
  function apply() {
    const argument = { clamp: value.valueAsNumber, patch: source.value }[kind.value] ?? null;
    const neurons = whole.selected ? null : panel.picked;
    frame.send({ intervention: { kind: kind.value, layer: panel.view.layer, neurons, at: panel.cursor, value: argument } });
  }
  const clear = h("button", { onclick: () => (frame.send({ intervention: {} }), frame.root.focus({ preventScroll: true })) }, "Clear");
  const difference = h("input", { type: "checkbox", onchange: () => panel.showDifference(difference.checked) });
  const [summary, toggle] = [h("p.effect"), h("label", {}, difference, "show the difference")];
  function draw() {
    picked.disabled = !panel.picked.length;
    (wantsWhole || picked.disabled ? whole : picked).selected = true;
    clear.hidden = toggle.hidden = !panel.text.after;
    summary.textContent = panel.text.after
      ? `${panel.text.intervention}: total loss ${signed(panel.text.loss_change)} nats`
      : `Acts at the cursor, on ${panel.view.edited} in layer ${panel.view.layer}.`;
  }
  const controls = model.get("live") ? h("div.row", {}, kind, scope, value, source, h("button", { onclick: apply }, "Apply"), clear) : null;
  return { node: controls || model.get("text").after ? titled("Intervene", controls, summary, toggle) : h("div"), draw };
}

function cardPart(panel) {
  const node = h("section.card");
  function draw() {
    const neuron = panel.picked.at(-1);
    node.hidden = neuron === undefined;
    if (node.hidden) return;
    const { view, model } = panel;
    const stored = model.get("cards")[`${view.layer}/${neuron}`];
    const card = stored?.signal === view.edited ? stored : undefined;
    const fact = (name, text) => [h("dt", {}, name), h("dd", {}, text)];
    const facts = view.stats["half-life"] ? fact("half-life here", `${number(view.stats["half-life"][neuron])} tokens`) : [];
    if (card?.half_life !== undefined) facts.push(...fact("on held-out text", `${number(card.half_life)} (untrained: ${number(card.initial_half_life)})`));
    if (card?.cost !== undefined) facts.push(...fact("ablating it costs", `${signed(card.cost)} nats per token`));
    const context = ({ before, token, after, value }) =>
      h("li", {}, h("span.lead", {}, h("bdi", {}, printable(before))), h("mark", {}, printable(token)), h("span.tail", {}, printable(after)), h("output", {}, number(value)));
    const pending = model.get("live") ? "reading held-out text…" : "no card was saved for this neuron";
    const note = h("p.hint", {}, card?.note ?? pending);
    node.replaceChildren(h("h4", {}, `Layer ${view.layer}, neuron ${neuron}`), h("dl", {}, ...facts), h("ul.contexts", {}, ...(card?.contexts ?? []).map(context)), note);
  }
  return { node, draw };
}
