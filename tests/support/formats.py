"""Checks the fields of the commands' JSON against the lists in tests/data/json_fields/.

A release may add fields, but not rename or remove any. After adding one, run its test with
RECORD=1.
"""

import json
import os

from jobs import DATA

FOLDER = DATA / "json_fields"


def _fields(document):
    found = set(document)
    for name, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            found |= {f"{name}[].{field}" for field in value[0]}
    return found


def check(command, document):
    file = FOLDER / f"{command}-{document['version']}.json"
    recorded = set(json.loads(file.read_text())) if file.exists() else set()
    assert recorded <= _fields(document)
    if os.environ.get("RECORD"):
        file.write_text(json.dumps(sorted(_fields(document)), indent=0) + "\n")
    else:
        assert recorded == _fields(document)
