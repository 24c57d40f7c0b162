// A stand-in for the widget's model, so that a saved panel runs with no Python and no network.

/** `views` holds the state that goes with each "layer/signal" that was saved. */
function savedModel({ state, views }) {
  const listeners = {};
  const assign = (values) => {
    Object.assign(state, values);
    for (const name of Object.keys(values)) listeners[`change:${name}`]?.forEach((listener) => listener());
  };
  Object.assign(state, views[`${state.layer}/${state.signal}`]);
  return {
    get: (name) => decoded(state[name]),
    set(name, value) {
      if (!["layer", "signal"].includes(name)) return assign({ [name]: value });
      const { layer, signal } = { ...state, [name]: value };
      const shown = views[`${layer}/${signal}`] ?? Object.values(views).find(({ view }) => view.layer === layer && view.opens); // layers may differ
      assign({ [name]: value, ...(shown && { signal: shown.view.signal, ...shown }) });
    },
    on: (event, listener) => (listeners[event] ??= []).push(listener),
    off() {},
    save_changes() {},
  };
}
