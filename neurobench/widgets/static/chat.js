// A conversation, for the server's page and the notebook panel alike.

const SAMPLING = [
  ["temperature", "Temperature", { min: 0, step: 0.1, title: "0 always takes the likeliest token" }],
  ["top_k", "Top-k", { min: 0, step: 1, title: "0 for all tokens" }],
  ["top_p", "Top-p", { min: 0, max: 1, step: 0.05 }],
  ["max_tokens", "Max tokens", { min: 1, step: 1, placeholder: "200" }],
  ["seed", "Seed", { min: 0, step: 1, placeholder: "random" }],
];
const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };

/** Tints tokens by one signal, from its lowest to its highest value in the conversation. */
class Colouring {
  constructor(frame, about) {
    const options = (pairs) => pairs.map(([value, text]) => h("option", { value }, text));
    const signals = options([["", "nothing"], ...about.signals.map((name) => [name, name])]);
    this.layersOf = (name) => {
      const layers = about.signal_layers[name] ?? [];
      const all = layers.length === about.layers ? "all layers" : `mean of ${layersInWords(layers)}`;
      return options([...(layers.length > 1 ? [["", all]] : []), ...layers.map((layer) => [layer, `layer ${layer}`])]);
    };
    this.signal = h("select", { ariaLabel: "signal", onchange: () => frame.send({ signal: this.signal.value }) }, ...signals);
    this.layer = h("select", { ariaLabel: "layer", onchange: () => this.paint() });
    this.ends = [h("output"), h("output")];
    this.scale = h("span.scale", {}, this.ends[0], h("span.ramp"), this.ends[1]);
    this.element = h("div.colouring", {}, h("label", {}, "Colour by", this.signal), this.layer, this.scale);
    this.spans = [];
    frame.watch(["signal"], () => {
      this.signal.value = frame.model.get("signal");
      const chosen = this.layer.value;
      this.layer.replaceChildren(...this.layersOf(this.signal.value));
      for (const option of this.layer.options) if (option.value === chosen) option.selected = true;
      this.paint();
    });
  }

  span(token) {
    const span = h("span.token", {}, token.text);
    this.spans.push([span, token.signals]);
    return span;
  }

  paint() {
    const name = this.signal.value;
    this.layer.hidden = !name || name === "surprise";
    const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
    const pick = (layers = []) => (this.layer.hidden || !this.layer.value ? mean(layers.filter((value) => value !== null)) : layers[this.layer.value]);
    const values = this.spans.map(([, signals]) => pick(signals[name]));
    const known = values.filter(Number.isFinite);
    const [low, high] = [Math.min, Math.max].map((extreme) => known.reduce((a, b) => extreme(a, b), known[0]));
    this.spans.forEach(([span], index) => {
      span.style.setProperty("--level", (values[index] - low) / (high - low) || 0);
      span.title = name && `${name} ${number(values[index])}`;
    });
    this.scale.hidden = !known.length;
    [low, high].forEach((value, index) => (this.ends[index].textContent = number(value)));
  }
}

/** `ask(body, receive, signal)` passes a reply's tokens to `receive` until `signal` aborts it, and gives how it ended. */
function chatView(model, el, ask) {
  const frame = new Frame(model, el);
  const about = model.get("about");
  const colouring = new Colouring(frame, about);
  const fields = SAMPLING.map(([name, text, bounds]) => [name, text, h("input", { type: "number", value: about.sampling[name] ?? "", ...bounds })]);
  const system = h("input", { type: "text", placeholder: "none" });
  const labels = fields.map(([, text, input]) => h("label", {}, text, input));
  const settings = h("div.settings", { hidden: true }, ...labels, about.chat ? h("label.wide", {}, "System message", system) : null);
  const toggle = h("button", { ariaExpanded: false, onclick: () => (toggle.ariaExpanded = !(settings.hidden = !settings.hidden)) }, "Sampling");
  const restart = h("button", { onclick: () => (frame.send({ turns: [], message: "" }), box.focus()) }, "New chat");
  const box = h("textarea", { ariaLabel: "message", rows: 1, placeholder: about.chat ? "Write a message" : "Write the start of a text" });
  const send = h("button.primary", { onclick: submit }, "Send");
  const stop = h("button.primary", { hidden: true, onclick: () => answering.abort() }, "Stop");
  const log = h("div.log", { role: "log" });
  const footer = h("footer", { hidden: !model.get("live") }, frame.message, settings, h("div.composer", {}, box, send, stop),
    h("div.tools", {}, h("span.hint", {}, "Enter sends · Shift+Enter for a new line · Esc stops"), toggle, restart));
  const facts = `${about.attention} attention · ${about.bank} bank · step ${about.step.toLocaleString("en")}`;
  frame.root.classList.add("chat");
  frame.root.append(h("header", {}, h("div", {}, h("h4", {}, model.get("title")), h("span.hint", {}, facts)), colouring.element), log, footer);
  let answering = null;

  box.addEventListener("keydown", onEnter(submit));
  frame.root.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !composing(event)) answering?.abort();
  });

  /** A reply of a model that was not fine-tuned is shown after the text that it continues. */
  function draw(turns) {
    colouring.spans = [];
    const bubble = ({ role, content, tokens, finish }, index) => {
      if (role !== "assistant") return about.chat ? [h("div.turn.user", {}, content)] : [];
      const text = h("span.reply", {}, ...(tokens?.map((token) => colouring.span(token)) ?? [content]));
      const ending = ENDINGS[finish] ?? (finish && !content ? "The model ended at once" : null);
      const start = about.chat ? null : h("span.start", {}, turns[index - 1]?.content);
      return [h("div.turn.assistant", {}, start, text, ending && h("span.hint", {}, ending))];
    };
    const welcome = about.chat ? "Ask it something." : "This model was not fine-tuned, so it continues what you write.";
    log.replaceChildren(...(turns.length ? turns.flatMap(bubble) : [h("p.welcome", {}, welcome)]));
    log.scrollTop = log.scrollHeight;
    colouring.paint();
    frame.root.dataset.drawn = turns.length;
  }

  function busy(controller) {
    const onButton = [send, stop].includes(frame.root.getRootNode().activeElement);
    answering = controller;
    [send.hidden, stop.hidden, restart.disabled, log.ariaBusy] = [!!controller, !controller, !!controller, !!controller];
    if (onButton) box.focus(); // it has just been hidden; focus that is elsewhere stays there
  }

  async function submit() {
    if (answering || !box.value.trim()) return;
    const unreadable = fields.find(([, , input]) => input.validity.badInput);
    if (unreadable) return frame.send({ message: `${unreadable[1]} is not a number.` });
    const [before, asked, reply] = [model.get("turns"), { role: "user", content: box.value }, { role: "assistant", content: "", tokens: [] }];
    const history = about.chat ? [...(system.value ? [{ role: "system", content: system.value }] : []), ...before] : [];
    const chosen = fields.filter(([, , input]) => input.value).map(([name, , input]) => [name, Number(input.value)]);
    const messages = [...history, asked].map(({ role, content }) => ({ role, content }));
    let painting = 0;
    const receive = (tokens) => {
      reply.tokens.push(...tokens);
      reply.content += tokens.map((token) => token.text).join("");
      painting ||= requestAnimationFrame(() => {
        const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        const text = log.lastChild.querySelector(".reply");
        text.append(...reply.tokens.slice(text.children.length).map((token) => colouring.span(token)));
        if (colouring.signal.value) colouring.paint();
        if (following) log.scrollTop = log.scrollHeight;
        painting = 0;
      });
    };
    box.value = "";
    frame.send({ message: "" });
    draw([...before, asked, reply]);
    busy(new AbortController());
    try {
      reply.finish = await ask({ messages, signals: about.signals, ...Object.fromEntries(chosen) }, receive, answering.signal);
    } catch (error) {
      if (answering.signal.aborted) reply.finish = "stopped";
      else frame.send({ message: error instanceof TypeError ? "The server cannot be reached." : error.message });
    }
    cancelAnimationFrame(painting);
    busy(null);
    if (reply.finish) return frame.send({ turns: [...before, asked, reply] });
    box.value ||= asked.content; // a message that was refused can be changed and sent again
    draw(before);
  }

  frame.watch(["turns"], () => answering || draw(model.get("turns")));
  frame.cleanups.push(() => answering?.abort());
  return frame.start(() => {});
}
