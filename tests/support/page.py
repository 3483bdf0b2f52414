"""Giving the web page its files."""

DROP = """names => {
    const dataTransfer = new DataTransfer();
    for (const name of names) dataTransfer.items.add(new File([name], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def choose(page, content=b"bytes that the API never opens"):
    page.get_by_label("ONNX model").set_input_files({"name": "m.onnx", "mimeType": "", "buffer": content})
