"""For each input line, runs `page.py` in that directory in a fork, without Ray, and prints its exit code.

The fork writes to the files `stdout` and `stderr` there. It inherits the modules that most pages would import.
"""

import gc
import os
import runpy
import sys
from importlib import import_module

gc.disable()
for module_name in ("pydantic_ai.models.openai", "fastapi", "raybus.testing"):
    import_module(module_name)
gc.freeze()
gc.set_threshold(10_000)
gc.enable()


def run_page(directory):
    from raybus import App, testing

    os.chdir(directory)
    os.environ.update(XDG_DATA_HOME=f"{directory}/.data", RAYBUS_JOURNAL=f"{directory}/.journal")
    sys.path[0] = directory
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    App.start = lambda app, journal=None, address=None: testing.start(app, journal=journal or f"journal-{app.name}")
    runpy.run_path("page.py", run_name="__main__")


for line in sys.stdin:
    if not (child_pid := os.fork()):
        run_page(line.rstrip("\n"))
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
