"""Runs this process as a server or as the scheduler, as DMLC_ROLE says.

The import itself does the serving, as in BytePS, and returns when the job has ended. If the job
fails, the process logs the cause and exits with status 1.

Example:
    ```sh
    DMLC_ROLE=server python -c "import byteps_like.server"
    ```
"""

import os as _os
import sys as _sys

from ._config.settings import read_settings as _read_settings
from ._config.typos import warn_of_near_misses as _warn_of_near_misses
from ._errors import Error as _Error
from ._log import logger as _logger
from ._roles.serving import serve as _serve

try:
    _warn_of_near_misses(_os.environ)
    _serve(_read_settings(_os.environ))
except _Error as _error:
    _logger.error(_error)
    _sys.exit(1)
