"""Starts Python in a process that has torch imported already, which saves seconds each time.

The processes, their signals and their files are real. Only the interpreter's start is left out:
where a script would start Python again, the process (or its fork) forgets the project's modules and
runs the new script. A command that begins with "--exec" gets none of this, and
test_real_starts.py sends each kind of command that way.
"""

import _imp
import atexit
import gc
import hashlib
import logging
import marshal
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

from hydra.core.singleton import Singleton
from matplotlib.figure import Figure
from PIL import Image

TEMPLATE = Path(__file__).resolve().parent.parent / "{{cookiecutter.project_slug}}"
READ_AT_THE_START = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}  # as the server has them
LIBRARIES = (sys.prefix, sys.base_prefix)


def child(argv, cwd, env, log, bytecode):
    os.setsid()  # a group of its own, as a terminal gives a command
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or in a shell's background
    os.chdir(cwd)
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_APPEND), number)
    if argv[0] == "--exec":
        os.execvpe(argv[1], argv[1:], env)
    gc.freeze()
    _share_bytecode(Path(bytecode))
    _leave_a_runs_pictures_blank()
    Interpreter().run(argv, env)


def _leave_a_runs_pictures_blank():
    """To render curves.png and memory.png takes a third of a short run."""
    render = Figure.savefig

    def savefig(figure, file, **options):
        if Path(getattr(file, "name", "")).name in (".curves.png.tmp", ".memory.png.tmp"):
            return Image.new("L", (1, 1)).save(file, "png")
        render(figure, file, **options)

    Figure.savefig = savefig


def _share_bytecode(folder):
    """Each test has a copy of the project, which would otherwise be compiled at every start."""
    compile_anew = SourceFileLoader.source_to_code

    def source_to_code(loader, data, path, *args, **options):
        file = folder / hashlib.sha256(data).hexdigest()
        with suppress(OSError, EOFError, ValueError):  # absent, or half written
            _imp._fix_co_filename(code := marshal.loads(file.read_bytes()), str(path))
            return code
        code = compile_anew(loader, data, path, *args, **options)
        with suppress(OSError):
            file.write_bytes(marshal.dumps(code))
        return code

    SourceFileLoader.source_to_code = source_to_code


class Interpreter:
    def __init__(self):
        self.path = [entry for entry in sys.path if entry.startswith(LIBRARIES)]
        self.finders = sys.meta_path[:]
        self.filters = warnings.filters[:]
        self.hydra = dict(Singleton._instances)
        execve = os.execve
        popen = subprocess.Popen.__init__

        def quick_execve(program, command, env):
            if self._can_run(command, env):
                self.run(command[1:], env)
            execve(program, command, env)

        def quick_popen(process, args, *more, **options):
            if self._can_run(args, env := dict(options.get("env") or os.environ)):
                options["preexec_fn"] = lambda: self._run_in_a_fork(args[1:], env)
            popen(process, args, *more, **options)

        os.execve = quick_execve
        subprocess.Popen.__init__ = quick_popen

    def _can_run(self, command, env):
        words = [str(word) for word in command if word != "-u"]
        is_a_script = words[0] == sys.executable and (words[1] == "-m" or words[1][0] != "-")
        return is_a_script and READ_AT_THE_START.items() <= dict(env).items()

    def _run_in_a_fork(self, argv, env):
        """Closing its files, as exec would, also tells Popen that the start has worked."""
        null = os.open(os.devnull, os.O_RDWR)
        for number in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2, null}:
            os.dup2(null, number)
        self.run([str(word) for word in argv if word != "-u"], env)

    def run(self, argv, env):
        self._forget(dict(env))
        status = 0
        sys.argv = argv[1:] if argv[0] == "-m" else [*argv]
        try:
            if argv[0] == "-m":
                sys.path.insert(0, os.getcwd())
                runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(TEMPLATE / "utils/launch/_project_root.py"))["add_to_path"]()
                sys.path.insert(0, str(Path(argv[0]).resolve().parent))
                runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as end:
            status = end.code if isinstance(end.code, int | None) else 1
            print("" if status == end.code else f"{end.code}\n", end="", file=sys.stderr)
        except BaseException:
            status = traceback.print_exc() or 1
        with suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            multiprocessing.util._exit_function()
            sys.stdout.flush()
        os._exit(status or 0)

    def _forget(self, env):
        os.environ.clear()
        os.environ.update(env)
        for name, module in list(sys.modules.items()):
            facts = getattr(module, "__dict__", {})
            places = [facts.get("__file__"), *getattr(facts.get("__path__"), "_path", ())]
            is_own = any(str(p).startswith("/") and not p.startswith(LIBRARIES) for p in places)
            if is_own and name != "__main__" and not name.startswith(("torch", "_remote_module")):
                del sys.modules[name]
        sys.path[:] = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *self.path]
        sys.meta_path[:] = self.finders
        warnings.filters[:] = self.filters
        sys.path_importer_cache.clear()
        sys.stdout = open(1, "w", 1, errors=sys.__stdout__.errors, closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        sys.dont_write_bytecode = True
        Singleton._instances = dict(self.hydra)
        logging.root.handlers = []
        logging.root.level = logging.WARNING
        multiprocessing.process._parent_process = None
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                is_interrupt = number == signal.SIGINT
                signal.signal(
                    number, signal.default_int_handler if is_interrupt else signal.SIG_DFL
                )
        atexit._clear()
        gc.enable()
