"""python -m tests.hosts.workers.measure: what cronroute adds to a Worker."""

import gzip
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.hosts.workers import session


def compressed_sizes(python_modules):
    """The gzipped bytes of each vendored package, apart from the SDK that every Worker has."""
    names = (info.name.partition("-")[0] for info in python_modules.glob("*.dist-info"))
    sizes = {}
    for name in sorted(set(names) - {"workers_runtime_sdk"}):
        files = sorted(path for path in python_modules.glob(f"{name}*/**/*") if path.is_file())
        sizes[name] = len(gzip.compress(b"".join(path.read_bytes() for path in files)))
    return sizes


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        modules = session.vendor(Path(folder))
        for name, size in compressed_sizes(modules).items():
            print(f"{name}: {size / 1024:.0f} KiB, compressed")
        starts = []
        for _ in range(5):
            with session.pyodide(modules) as call:
                starts.append(call("harness.timings"))
        for name in starts[0]:
            print(f"{name}: {median(start[name] for start in starts):.1f} ms")
