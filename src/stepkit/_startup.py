"""Keeps a script's own files, such as a `statistics.py`, from replacing the modules that stepkit imports.

`python -m stepkit` has the current folder first on the path, and PYTHONPATH may name it too. So while
`stepkit run` and `stepkit profile` start, the standard library comes first. This file is imported before any
other, and uses only modules that Python has already loaded.
"""

import os
import sys

given_path = list(sys.path)

# The word of Python's own command line that names what it runs: `stepkit`, `-mstepkit` or `bin/stepkit`.
_place = len(sys.orig_argv) - len(sys.argv)
if sys.argv[1:2] in (["run"], ["profile"]) and _place > 0 and sys.orig_argv[_place].endswith("stepkit"):
    sys.path.sort(key=lambda entry: not entry.startswith(os.path.dirname(os.__file__)))
