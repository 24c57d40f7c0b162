"""Controls worked as a person works them. Playwright's `fill` and `select_option` press no key, so they prove none."""

import json

from neurobench.bench.browser import SESSION

HOSTILE = "</script><img src=x onerror=window.ran=1>"
SHORTCUTS = "a b dd x m 1 ii 00 z"  # each is a command of JupyterLab's


def type_in(box, text):
    """Replace what `box` holds."""
    box.click()
    box.press("ControlOrMeta+a")
    box.press("Backspace")
    box.page.keyboard.type(str(text))


def enter(box, text):
    type_in(box, text)
    box.page.keyboard.press("Enter")


def choose(menu, text):
    """Open a menu, and walk down to the option `text`."""
    options = menu.locator("option:enabled").all_text_contents()
    menu.click()
    for key in ["Home", *["ArrowDown"] * options.index(str(text)), "Enter"]:
        menu.page.keyboard.press(key)


def slide(slider, place):
    slider.press("Home")
    for _ in range(place):
        slider.page.keyboard.press("ArrowRight")


def compose(box, text):
    """Add `text` through an input method, where Enter only confirms it."""
    box.focus()
    session = box.page.context.new_cdp_session(box.page)
    session.send("Input.imeSetComposition", {"text": text, "selectionStart": len(text), "selectionEnd": len(text)})
    session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    session.send("Input.insertText", {"text": text})
    session.detach()


def press(view, name):
    view.get_by_role("button", name=name, exact=True).click()


def ask_kernel(page, expression, code=""):
    """Run `code` in the page's kernel, and return `expression`, which JSON must be able to hold."""
    wanted = {"it": f"__import__('json').dumps({expression}).encode().hex()"}
    request = {"code": code, "silent": True, "user_expressions": wanted}
    reply = page.evaluate(f"async (request) => (await {SESSION}.kernel.requestExecute(request).done).content", request)
    answer = reply.get("user_expressions", {}).get("it", reply)
    assert answer["status"] == "ok", f"{answer.get('ename')}: {answer.get('evalue')}"
    return json.loads(bytes.fromhex(answer["data"]["text/plain"].strip("'")))


def cell(panel, token, row, tokens, rows):
    box = json.loads(panel.locator(".heatmap").get_attribute("data-box"))
    return {"x": box["x"] + (token + 0.5) / tokens * box["w"], "y": box["y"] + (row + 0.5) / rows * box["h"]}
