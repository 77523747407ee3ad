"""Imports the real MXNet in this module's place, with our stores for dist_sync and dist_async."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

# MXNet's own import serves in these two roles, and then exits.
if os.environ.get("DMLC_ROLE") in ("server", "scheduler"):
    importlib.import_module("byteps_like.server")
    sys.exit()

_others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_spec = PathFinder.find_spec("mxnet", _others)
if _spec is None or _spec.loader is None:
    raise ModuleNotFoundError("No module named 'mxnet'", name="mxnet")
sys.modules["mxnet"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["mxnet"])
importlib.import_module("byteps_like.mxnet")
