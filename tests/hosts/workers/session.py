"""Builds the wheel, vendors it as pywrangler does, and starts driver.mjs on the result."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SDK = "workers-runtime-sdk==1.9.5"


def vendor(folder):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    target = ["--target", folder / "python_modules", "--python-platform", "wasm32-pyodide2024"]
    subprocess.run([*uv, "pip", "install", "-p", sys.executable, *target, wheel, SDK], check=True)
    return folder / "python_modules"


@contextmanager
def pyodide(python_modules):
    """A function that calls "module.function" from this folder under Pyodide."""
    assert (HERE / "node_modules").exists(), f"Run `npm ci` in {HERE}."
    command = ["node", HERE / "driver.mjs", python_modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as node:

        def call(name):
            print(name, file=node.stdin, flush=True)
            reply = json.loads(node.stdout.readline() or '{"error": "Node has exited."}')
            if "error" in reply:
                raise AssertionError(reply["error"])
            return reply["result"]

        try:
            yield call
        finally:
            node.stdin.close()
            try:
                node.wait(20)
            except subprocess.TimeoutExpired:
                node.terminate()  # Miniflare then stops workerd
