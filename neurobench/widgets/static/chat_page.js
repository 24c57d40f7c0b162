// The chat as the server's page: replies come as server-sent events.

async function askServer(body, receive, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch("v1/chat/completions", { method: "POST", headers, body: JSON.stringify({ ...body, stream: true }), signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", chunk; !(chunk = await reader.read()).done; ) {
    const events = (unread + chunk.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const { choices, error } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      receive(choices[0].tokens);
      if (choices[0].finish_reason) return choices[0].finish_reason;
    }
  }
  throw new Error("The server stopped before the reply was finished.");
}

fetch("health")
  .then((response) => response.json())
  .then((about) => {
    document.title = `${about.model} · neurobench`;
    const state = { about, title: about.model, turns: [], signal: "", message: "", theme: "auto", live: true };
    chatView(savedModel({ state, views: {} }), document.body, askServer);
    document.querySelector("[aria-label=message]").focus();
  });
