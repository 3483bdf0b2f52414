"""Giving the web page its files, and sending them."""

DROP = """names => {
    const dataTransfer = new DataTransfer();
    for (const name of names) dataTransfer.items.add(new File([name], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def choose(page, content=b"bytes that the API never opens"):
    page.get_by_label("ONNX model").set_input_files({"name": "m.onnx", "mimeType": "", "buffer": content})


def press_compile(page):
    page.get_by_role("button", name="Compile", exact=True).click()


def hold_uploads(page):
    """Gives a function that presses Compile, and returns the upload's route before the service has it."""
    held = []
    page.route("**/compile", held.append)

    def start():
        press_compile(page)
        while not held:
            page.wait_for_timeout(20)
        return held.pop()

    return start


def go_to(page, address):
    page.evaluate("address => { location.hash = address }", address)
