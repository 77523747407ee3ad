"""Importing this module serves as DMLC_ROLE, server or scheduler, until the job ends."""

import os as _os
import sys as _sys

from ._errors import Error as _Error
from ._roles import serve as _serve
from ._settings import read_settings as _read_settings
from ._spelling import warn_of_near_misses as _warn_of_near_misses

_warn_of_near_misses(_os.environ)
try:
    _serve(_read_settings(_os.environ))
except _Error as _error:
    _sys.exit(f"byteps_like: {_error}")
