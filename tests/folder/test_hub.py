"""hf:// through the real huggingface_hub, on a hub of our own."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.service import save_model

PROGRAM = """if True:
    import json, sys, kiln
    from tests.support.folders import read
    for address in sys.argv[1:]:
        try:
            folder = read(address)
            data = [name for each in folder.members for name in each.submission.data]
            assert all((folder.root / file).is_file() for file in folder.copies)
            print(json.dumps([folder.models, data, folder.copies, sorted(folder.not_copied)]))
        except kiln.KilnError as error:
            print(json.dumps(error.message))"""
COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


@pytest.fixture
def hub(tmp_path):
    """Its address, and the files that it has been asked for."""
    model = save_model(tmp_path, "model.bin")
    main = {"model.onnx": model.read_bytes(), "model.bin": (tmp_path / "model.bin").read_bytes()}
    others = ("voices-v1.0.bin", "a [1].txt", "pytorch_model.bin", "model_q4.onnx", "model_q4.onnx_data")
    trees = {"a" * 40: main | {name: name.encode() for name in others}, "b" * 40: {"sub/new.onnx": b"new"}}
    asked = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            route = re.fullmatch(r"(?:/api/models)?/o/m(?:/(\w+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
            kind, revision, name = (
                (unquote(each or "") for each in route.groups()) if route else ("", "?", "")
            )
            if (commit := COMMITS.get(revision or "main", revision)) not in trees:
                return self.send_error(404)
            if kind == "resolve":
                asked.add(name)
                body = trees[commit][name]
            elif kind == "tree":
                listed = [
                    {"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in trees[commit].items()
                ]
                body = json.dumps(listed).encode()
            else:
                siblings = [{"rfilename": each} for each in trees[commit]]
                body = json.dumps({"id": "o/m", "sha": commit, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()
        thread.join()


def test_a_folder_is_fetched_and_then_opens_offline(hub, tmp_path, pytestconfig):
    def read(**variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub[0], "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        addresses = [
            "hf://o/m",
            "hf://o/m@refs/pr/1/sub",
            "hf://o/m@refs%2Fpr%2F1/sub/new.onnx",
            "hf://o/m@no",
        ]
        command = [sys.executable, "-c", PROGRAM, *addresses]
        lines = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath).splitlines()
        *folders, error = map(json.loads, lines)
        assert "cannot be fetched" in error
        return folders

    copies, unfetched = (
        ["a [1].txt", "voices-v1.0.bin"],
        ["model_q4.onnx", "model_q4.onnx_data", "pytorch_model.bin"],
    )
    online = read()
    assert online == [
        [["model.onnx"], ["model.bin"], copies, ["model.bin", *unfetched]],
        *[[["new.onnx"], [], [], []]] * 2,
    ]
    assert hub[1] == {"model.onnx", "model.bin", "sub/new.onnx", *copies}
    assert [each[:3] for each in read(HF_HUB_OFFLINE="1")] == [each[:3] for each in online]
