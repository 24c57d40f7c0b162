// The chat as a notebook panel: replies come as messages from the kernel.

function render({ model, el }) {
  const askKernel = (body, receive, signal) => {
    const id = Math.random();
    let hear;
    return new Promise((resolve, reject) => {
      hear = (message) => {
        if (message.id !== id) return;
        receive(message.tokens);
        if (message.error) reject(new Error(message.error));
        if (message.finish) resolve(message.finish);
      };
      signal.addEventListener("abort", () => {
        model.send({});
        reject(signal.reason);
      });
      model.on("msg:custom", hear);
      model.send({ id, body });
    }).finally(() => model.off("msg:custom", hear));
  };
  return chatView(model, el, askKernel);
}
