// The explorer: one cursor and one selection, which all parts follow. Scrubbing never waits for Python.

const PARTS = {
  top: { controls: controlsPart, tokens: tokensPart, transport: transportPart },
  main: { heatmap: heatmapPart, trajectories: trajectoriesPart },
  side: { next: nextPart, intervention: interventionPart, card: cardPart },
};
const KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const floats = (bytes) => (bytes?.byteLength ? new Float32Array(bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength)) : null);

class Explorer {
  constructor(model, host) {
    Object.assign(this, { model, frame: new Frame(model, host), cursor: model.get("cursor"), parts: [], wantsDifference: false });
    const columns = Object.entries(PARTS).map(([column, makers]) => {
      const parts = Object.keys(makers).filter((name) => model.get("parts").includes(name)).map((name) => makers[name](this));
      this.parts.push(...parts);
      return parts.length ? h(`div.${column}`, {}, ...parts.map((part) => part.node)) : null;
    });
    const { root, message } = this.frame;
    root.append(h("div", {}, message, columns[0]), h("div.columns", {}, ...columns.slice(1)));
    root.addEventListener("keydown", (event) => {
      if (!(event.key in KEYS) || event.target.matches("input, textarea, select")) return;
      event.preventDefault();
      this.moveTo(this.cursor + KEYS[event.key]);
    });
    const follow = ({ detail }) => detail.from !== this && detail.group === model.get("group") && this.moveTo(detail.cursor, false);
    addEventListener("neurobench-cursor", follow);
    this.frame.cleanups.push(() => removeEventListener("neurobench-cursor", follow), () => clearTimeout(this.settling));
  }

  start() {
    const { frame, model } = this;
    const stop = frame.start(() => this.draw());
    frame.watch(["view"], () => this.load());
    frame.watch(["neurons", "sort", "cards", "message"], () => this.draw());
    frame.watch(["cursor"], () => this.settling || this.moveTo(model.get("cursor"), false));
    return stop;
  }

  load() {
    const { model } = this;
    if (!model.get("view").neurons) return;
    const [shape, view, text] = [this.shape, model.get("view"), model.get("text")];
    Object.assign(this, { view, text, tokens: text.tokens, values: floats(model.get("values")), baseline: floats(model.get("baseline")) });
    this.shape = `${text.tokens.length} × ${view.neurons}`;
    if (shape !== this.shape) this.zoom = { token: [0, text.tokens.length], row: [0, view.neurons] };
    this.showDifference(this.wantsDifference);
  }

  showDifference(wanted) {
    [this.wantsDifference, this.difference] = [wanted, wanted && this.baseline !== null];
    this.shown = this.difference ? this.values.map((value, i) => value - this.baseline[i]) : this.values;
    this.draw();
  }

  get picked() {
    return this.model.get("neurons").filter((neuron) => neuron >= 0 && neuron < this.view.neurons);
  }

  /** A saved page may have switched to a signal that lacks the chosen order. */
  get sort() {
    const { sort } = this.view.choices;
    return sort.includes(this.model.get("sort")) ? this.model.get("sort") : sort[0];
  }

  value(token, neuron) {
    return this.shown[token * this.view.neurons + neuron];
  }

  draw() {
    if (!this.view) return;
    for (const part of this.parts) part.draw?.();
    this.move();
    Object.assign(this.frame.root.dataset, { drawn: `${this.view.layer}/${this.view.signal}`, revision: this.view.revision });
  }

  move() {
    this.cursor = clamp(this.cursor, 0, this.tokens.length - 1);
    for (const part of this.parts) part.move?.();
    this.frame.root.dataset.cursor = this.cursor;
  }

  /** Python hears of the cursor only once it has come to rest. */
  moveTo(cursor, own = true) {
    if (!this.view) return;
    this.cursor = clamp(cursor, 0, this.tokens.length - 1);
    const [low, high] = this.zoom.token;
    const pan = this.cursor - clamp(this.cursor, low, high - 1);
    this.zoom.token = [low + pan, high + pan];
    pan ? this.draw() : this.move();
    if (!own) return;
    dispatchEvent(new CustomEvent("neurobench-cursor", { detail: { group: this.model.get("group"), cursor: this.cursor, from: this } }));
    clearTimeout(this.settling);
    this.settling = setTimeout(() => {
      this.settling = null;
      this.frame.send({ cursor: this.cursor });
    }, 250);
  }

  x(box, token) {
    const [low, high] = this.zoom.token;
    return box.x + ((token + 0.5 - low) / (high - low)) * box.w;
  }

  place(line, box) {
    const width = Math.max(3, box.w / (this.zoom.token[1] - this.zoom.token[0]));
    line.style.cssText = `width: ${width}px; height: ${box.h}px; translate: ${this.x(box, this.cursor) - width / 2}px ${box.y}px`;
  }

  zoomBy(axis, factor, centre) {
    const [[low, high], whole] = [this.zoom[axis], axis === "token" ? this.tokens.length : this.view.neurons];
    const size = clamp(Math.round((high - low) * factor), Math.min(4, whole), whole);
    const middle = centre ?? (low + high) / 2;
    const share = middle >= low && middle < high ? (middle + 0.5 - low) / (high - low) : 0.5;
    const start = clamp(Math.round(middle + 0.5 - share * size), 0, whole - size);
    this.zoom[axis] = [start, start + size];
    this.draw();
  }

  pick(neuron, adding) {
    const others = this.picked.filter((other) => other !== neuron);
    this.setPicked(adding ? (others.length < this.picked.length ? others : [...others, neuron]) : [neuron]);
  }

  setPicked(neurons) {
    const valid = neurons.every((neuron) => Number.isInteger(neuron) && neuron >= 0 && neuron < this.view.neurons);
    this.frame.send(valid ? { neurons: [...new Set(neurons)], message: "" } : { message: `neurons are whole numbers from 0 to ${this.view.neurons - 1}` });
  }
}

function render({ model, el }) {
  return new Explorer(model, el).start();
}
