"""Times a rank's work, with the same code for every framework and contestant."""

import json
import sys
import time
from pathlib import Path


def timed(library, action):
    """Returns the wall and CPU seconds that `action` takes.

    The second barrier keeps a fast rank's checks off the cores while a slow rank is still timed.
    """
    library.barrier()
    cpu, began = time.process_time(), time.perf_counter()
    action()
    elapsed = time.perf_counter() - began
    library.barrier()
    return elapsed, time.process_time() - cpu


def measure(libraries, tasks):
    """Does the work that the command line names: LIBRARY WORK_FILE."""
    name, file = sys.argv[1], Path(sys.argv[2])
    work = json.loads(file.read_text())
    library = libraries[name](work)
    results = [
        list(tasks[work["task"]](library, case, iterations)) for case, iterations in work["cases"]
    ]
    file.with_name(f"{library.rank}.json").write_text(json.dumps(results))
