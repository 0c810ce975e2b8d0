"""Runs a script in a process of its own, without the seconds that it takes to import torch.

The process is a fork of a server that has imported neither Lightning nor GradGuard. It ends as any interpreter does.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_TIME_OUT = 200
_SLOW_IMPORTS = ["torch._dynamo", "torchmetrics"]


@contextmanager
def server():
    """Yields a function that runs a script. `path` goes before the installed packages, as `PYTHONPATH` does."""

    def run(script, *arguments, path=(), **variables):
        command = [str(each) for each in (script, *arguments)]
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, name) for name in ("stdout", "stderr")]
            job = [command, list(map(str, path)), os.getcwd(), os.environ | variables, list(map(str, outputs))]
            print(json.dumps(job), file=process.stdin, flush=True)
            status = int(process.stdout.readline())
            return subprocess.CompletedProcess(command, status, *(each.read_text("utf-8") for each in outputs))

    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield run


def _become(command, path, folder, environment, outputs):
    signal.alarm(_TIME_OUT)
    for stream, file, mode in zip((0, 1, 2), (os.devnull, *outputs), "rww", strict=True):
        with open(file, mode) as opened:
            os.dup2(opened.fileno(), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    script = Path(command[0]).resolve()
    sys.argv, sys.path[:1] = command, [str(script.parent), *path]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy all the pages that a collection touches
    gc.enable()
    for line in sys.stdin:
        if not os.fork():
            _become(*json.loads(line))
            break
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
