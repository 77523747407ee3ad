"""Run a script that imports byteps or horovod, or uses MXNet's dist_sync, unchanged.

usage: python -m byteps_like.compat SCRIPT [ARGS...]
       python -m byteps_like.compat -m MODULE [ARGS...]
"""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    """Replace this process by a Python that runs the script. Returns only for help or an error."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if arguments in ([], ["-m"]) or (arguments[0].startswith("-") and arguments[0] != "-m"):
        print(__doc__, file=sys.stderr)
        return 2
    # Through the environment, so that the script's own child processes find the names too.
    path = [str(Path(__file__).with_name("_path")), os.environ.get("PYTHONPATH")]
    if importlib.util.find_spec("mxnet") is not None:
        path.insert(1, str(Path(__file__).with_name("_mxnet_path")))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    # Python's own options, such as -u, come before the -m that has started this.
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments) - 1]
    if options[-1:] == ["-m"]:
        options.pop()
    elif options and options[-1].endswith("m") and options[-1].startswith("-"):
        options[-1] = options[-1][:-1]  # As in -um.
    if sys.flags.ignore_environment:
        print("byteps_like.compat needs PYTHONPATH, which -E and -I switch off.", file=sys.stderr)
        return 2
    return os.execv(sys.executable, [sys.executable, *options, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
