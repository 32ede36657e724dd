"""python -m tests.hosts.workers.measure: what cronroute adds to a Worker."""

import gzip
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.hosts.workers import session


def sizes_of(python_modules):
    """Each vendored package's bytes, plain and gzipped, apart from the SDK of every Worker."""
    names = (info.name.partition("-")[0] for info in python_modules.glob("*.dist-info"))
    sizes = {}
    for name in sorted(set(names) - {"workers_runtime_sdk"}):
        files = sorted(path for path in python_modules.glob(f"{name}*/**/*") if path.is_file())
        content = b"".join(path.read_bytes() for path in files)
        sizes[name] = len(content), len(gzip.compress(content))
    return sizes


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        modules = session.vendor(Path(folder))
        for name, (plain, compressed) in sizes_of(modules).items():
            print(f"{name}: {plain // 1024} KiB, or {compressed // 1024} KiB compressed")
        starts = []
        for _ in range(5):
            with session.pyodide(modules) as call:
                starts.append(call("harness.timings"))
        for name in starts[0]:
            print(f"{name}: {median(start[name] for start in starts):.1f} ms")
