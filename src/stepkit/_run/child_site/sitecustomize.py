"""Python runs this file as it starts, in each process that a script under `stepkit run` starts.

Its folder is in such a process's PYTHONPATH. The process may be of any version of Python, and may not
have stepkit, so the file uses nothing else until it has checked.
"""

import os
import sys


class _Warner:
    """Most Python programs that a script starts never import PyTorch, and need no budget."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.nn":
            print(
                "stepkit: no budget is kept in",
                sys.executable,
                "as it cannot import stepkit",
                file=sys.stderr,
            )


def _begin() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != folder]
    if any(rest):
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    settings = os.environ.pop("STEPKIT_RUN", "")

    # This file hides any other of its name, such as Debian's.
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = this_module
        if error.name != __name__:
            raise

    loaded = set(sys.modules)
    try:
        from stepkit._run.command import begin_in_child
    except Exception:
        sys.meta_path.insert(0, _Warner())
    else:
        if settings:
            begin_in_child(settings, loaded)


_begin()
