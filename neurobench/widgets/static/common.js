// What every panel shares: elements, themes, colours and line charts.

/**
 * An element. Strings among the children become text nodes, so nobody's text is ever read as markup.
 * Properties such as `onclick` become listeners: an assigned handler that happens to return false cancels its event.
 */
function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node[key] = value;
  }
  node.classList.add(...classes);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

/** Whether a key belongs to an input method. Safari tells of the one that ends a composition only by its code. */
const composing = (event) => event.isComposing || event.keyCode === 229;

/** A key listener that calls `action` on Enter. Shift+Enter is left to make a new line. */
const onEnter = (action) => (event) => {
  if (event.key !== "Enter" || event.shiftKey || composing(event)) return;
  event.preventDefault();
  action();
};

/** Shows `chosen` among `choices`. Options that are the same stay, since replacing them disturbs an open menu. */
function fillMenu(menu, choices, chosen) {
  const same = menu.length === choices.length && choices.every((choice, i) => menu.options[i].value === String(choice));
  if (!same) menu.replaceChildren(...choices.map((choice) => new Option(choice, choice)));
  if (menu.value !== String(chosen)) menu.value = chosen;
}

/** The properties of a table's row or heading that a click or Enter presses. `key` names it for `fillTable`. */
const pressable = (key, action) => ({ key, tabIndex: 0, onclick: action, onkeydown: onEnter(action) });

/** Replaces a table's rows. The focus goes to the row or heading that takes the focused one's place. */
function fillTable(table, headings, rows) {
  const focused = table.querySelector(":focus")?.key;
  table.replaceChildren(h("thead", {}, h("tr", {}, ...headings)), h("tbody", {}, ...rows));
  if (focused) [...headings, ...rows].find(({ key }) => key === focused)?.focus({ preventScroll: true });
}

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const range = (count) => Array.from({ length: count }, (_, index) => index);
function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "–";
  const rounded = Number(value.toPrecision(digits));
  return value !== 0 && Math.abs(value) < 1e-3 ? rounded.toExponential() : String(rounded);
}
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const printable = (token) => token.replace("<|endoftext|>", "¶").replaceAll("\n", "↵").replaceAll("\t", "→");
/** Bytes as a saved page spells them become bytes again; any other value stays as it is. */
const decoded = (value) => (value?.base64 === undefined ? value : Uint8Array.from(atob(value.base64), (c) => c.charCodeAt(0)));
const layersInWords = (layers) => `${layers.length === 1 ? "layer" : "layers"} ${layers.join(", ")}`;
/** For a part of a panel that the layer in view cannot fill. */
const elsewhere = (what, layer, layers) => (layers.length ? `Layer ${layer} has no ${what}; they are in ${layersInWords(layers)}.` : `This model has no ${what}.`);
const titled = (title, ...children) => h("section", {}, h("h4", {}, title), ...children);

/** Okabe and Ito's colours, which colour-blind readers can tell apart. */
const SERIES = ["#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#d55e00", "#0072b2", "#999933", "#888888"];
const RAMPS = {
  signed: [[33, 102, 172], [146, 197, 222], [247, 247, 247], [244, 165, 130], [178, 24, 43]],
  signedDark: [[130, 195, 255], [45, 100, 165], [28, 30, 36], [170, 75, 50], [255, 170, 125]],
  positive: [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]],
};

/** 256 colours along a ramp, as the bytes of as many pixels. */
function palette(ramp) {
  const bytes = range(256).flatMap((index) => {
    const place = (index / 255) * (ramp.length - 1);
    const low = Math.min(Math.floor(place), ramp.length - 2);
    return [...ramp[low].map((channel, c) => channel + (ramp[low + 1][c] - channel) * (place - low)), 255];
  });
  return new Uint32Array(new Uint8ClampedArray(bytes).buffer);
}

function pageIsDark() {
  const { dataset, classList } = document.body;
  if (dataset.jpThemeLight) return dataset.jpThemeLight === "false";
  if (classList.contains("quarto-light") || classList.contains("quarto-dark")) return classList.contains("quarto-dark");
  return matchMedia("(prefers-color-scheme: dark)").matches;
}

/** Keeps JupyterLab from taking the keys that are pressed within `root`. */
function keepKeys(root) {
  // Its commands match whatever has the focus, unless that very element opts out: x on a menu would cut the cell.
  root.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = "true"));
  // It also listens on any text box within a cell, to cancel line breaks and undo.
  root.addEventListener("beforeinput", (event) => event.stopPropagation(), { capture: true });
}

/** A panel's root element, which is drawn again when its width or the theme changes. */
class Frame {
  constructor(model, host) {
    this.model = model;
    this.root = host.appendChild(h("div.neurobench", { tabIndex: 0 }));
    keepKeys(this.root);
    this.message = h("p.message", { role: "status" });
    this.cleanups = [];
    this.watch(["message"], () => (this.message.textContent = model.get("message")));
  }

  /** Calls `action` now, and whenever one of the model's `names` changes. */
  watch(names, action) {
    for (const name of names) {
      this.model.on(`change:${name}`, action);
      this.cleanups.push(() => this.model.off(`change:${name}`, action));
    }
    action();
  }

  send(values) {
    for (const [name, value] of Object.entries(values)) this.model.set(name, value);
    this.model.save_changes();
  }

  /** Starts drawing, and returns the function that stops it. */
  start(draw) {
    const themed = () => {
      const theme = this.model.get("theme");
      this.dark = theme === "auto" ? pageIsDark() : theme === "dark";
      this.root.classList.toggle("dark", this.dark);
      draw();
    };
    let width = this.root.clientWidth;
    const resized = new ResizeObserver(() => {
      if (width !== this.root.clientWidth) requestAnimationFrame(themed);
      width = this.root.clientWidth;
    });
    const restyled = new MutationObserver(() => this.dark !== pageIsDark() && themed());
    const scheme = matchMedia("(prefers-color-scheme: dark)");
    scheme.addEventListener("change", themed);
    resized.observe(this.root);
    restyled.observe(document.body, { attributeFilter: ["class", "data-jp-theme-light"] });
    this.watch(["theme"], themed);
    this.cleanups.push(() => resized.disconnect(), () => restyled.disconnect(), () => scheme.removeEventListener("change", themed));
    return () => this.cleanups.forEach((undo) => undo());
  }
}

const MARGIN = { left: 52, right: 56, top: 6, bottom: 32 };

/** A cleared canvas at the screen's resolution, with the box inside its margins. */
function surface(canvas, height, margin = MARGIN) {
  const width = Math.max(canvas.parentNode.clientWidth, 200);
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  const ink = getComputedStyle(canvas).color;
  const box = { x: margin.left, y: margin.top, w: width - margin.left - margin.right, h: height - margin.top - margin.bottom };
  const write = (text, x, y, align = "center", turn = 0) => {
    pen.save();
    Object.assign(pen, { fillStyle: ink, textAlign: align, textBaseline: "middle" });
    pen.translate(x, y);
    pen.rotate(turn);
    pen.fillText(text, 0, 0);
    pen.restore();
  };
  return { pen, box, ink, write, height };
}

/** Round numbers between two bounds. */
function ticks(low, high, count = 4, least = 0) {
  const rough = (high - low) / count || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough));
  return range(count + 2).map((i) => (Math.ceil(low / step) + i) * step).filter((tick) => tick <= high);
}

/** Draws `lines`, each {x, y, colour, dashed, fill}, and returns the box that they are in. */
function lineChart(canvas, lines, { height, xLabel, yLabel, xRange, logX, logY, margin }) {
  const { pen, box, ink, write } = surface(canvas, height, margin);
  const [fx, fy] = [logX, logY].map((log) => (log ? Math.log10 : (value) => value));
  const extent = (values) => {
    const finite = values.filter(Number.isFinite);
    const [low, high] = [finite.reduce((a, b) => Math.min(a, b), Infinity), finite.reduce((a, b) => Math.max(a, b), -Infinity)];
    return finite.length ? (low < high ? [low, high] : [low - 1, high + 1]) : [0, 1];
  };
  const [x0, x1] = xRange ?? extent(lines.flatMap((line) => line.x.map(fx)));
  const [y0, y1] = extent(lines.flatMap((line) => line.y.map((y) => (y === null ? NaN : fy(y)))));
  const px = (x) => box.x + ((x - x0) / (x1 - x0)) * box.w;
  const py = (y) => box.y + box.h * (0.96 - (0.92 * (y - y0)) / (y1 - y0));
  const marks = (low, high, log, count, least) => {
    if (!log) return ticks(low, high, count, least).map((tick) => [tick, tick]);
    const steps = high - low > 2.5 ? [1] : high - low > 0.7 ? [1, 2, 5] : null;
    const decades = range(Math.ceil(high) - Math.floor(low) + 1).map((i) => 10 ** (Math.floor(low) + i));
    const values = steps ? decades.flatMap((decade) => steps.map((step) => step * decade)) : ticks(10 ** low, 10 ** high, count);
    return values.map((value) => [Math.log10(value), value]).filter(([place]) => place >= low && place <= high);
  };
  for (const [place, value] of marks(y0, y1, logY, 4)) {
    Object.assign(pen, { fillStyle: ink, globalAlpha: 0.15 });
    pen.fillRect(box.x, Math.round(py(place)), box.w, 1);
    pen.globalAlpha = 1;
    write(number(value), box.x - 5, py(place), "right");
  }
  for (const [place, value] of marks(x0, x1, logX, 5, 1)) write(logX ? number(value) : String(value), px(place), box.y + box.h + 9);
  write(xLabel, box.x + box.w / 2, height - 8);
  write(yLabel, 7, box.y + box.h / 2, "center", -Math.PI / 2);
  pen.beginPath();
  pen.rect(box.x, box.y, box.w, box.h);
  pen.clip();
  for (const { x, y, colour, dashed, fill } of lines) {
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: dashed ? 1 : 1.7, lineJoin: "round" });
    pen.setLineDash(dashed ? [4, 3] : []);
    pen.beginPath();
    x.forEach((value, i) => y[i] !== null && pen.lineTo(px(fx(value)), py(fy(y[i]))));
    fill ? pen.fill() : pen.stroke();
  }
  return box;
}

const swatch = (colour) => h("span.swatch", { style: `background: ${colour}` });
