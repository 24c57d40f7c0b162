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
      const wanted = { ...state, [name]: value };
      assign({ [name]: value, ...(["layer", "signal"].includes(name) ? views[`${wanted.layer}/${wanted.signal}`] : {}) });
    },
    on: (event, listener) => (listeners[event] ??= []).push(listener),
    off() {},
    save_changes() {},
  };
}
