"""The reader of recordings, on a stored file of each format version and on damaged copies."""

import math
import struct

import pytest
from jobs import DATA

from byteps_like import UsageError
from byteps_like._recording import recordings

STORED = DATA / "version-1.bpstrace"
HEADER = b"BPSTRACE\1\0\0\0"
WAIT = 4  # Its value of `Record`.


def record(kind, content):
    return struct.pack("<BI", kind, len(content)) + content


def test_fields_of_version_1():
    recording = recordings.read(STORED)
    assert [one.kind for one in recording.operations] == ["broadcast"] + ["allreduce"] * 9
    assert all(one.began <= one.matched <= one.ended for one in recording.operations)
    assert not any(one.failed for one in recording.operations) and not recording.failure
    last = recording.samples[-1]
    assert last.totals.operations == 10
    assert last.totals.bytes == sum(one.bytes for one in recording.operations)
    assert last.has_kernel_figures and any(thread.is_ours for thread in last.threads)
    assert last.saved == 0


def test_version_2_says_what_packing_has_saved():
    last = recordings.read(DATA / "version-2.bpstrace").samples[-1]
    assert last.sent + last.received < last.saved < 2 * last.totals.bytes


def test_version_3_has_the_tables():
    samples = recordings.read(DATA / "version-3.bpstrace").samples
    (table,) = max(samples, key=lambda sample: len(sample.tables)).tables
    assert (table.name, table.rows) == ("items", 20_000) and table.bytes > 20_000 * 128
    assert samples[-1].received_for_tables > samples[-1].sent_for_tables > 0


def test_only_the_identity():
    first = recordings.read(STORED, only_identity=True)
    assert first.who == recordings.read(STORED).who and not first.operations


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"BPSTRACE\4\0\0\0", "has the format version 4, but .* reads only versions 1 to 3"),
        (b"BPS\0", "is not a recording"),
        (HEADER + record(WAIT, bytes(16)), "is damaged: it does not say whose it is"),
        (STORED.read_bytes() + record(200, b"x"), "is damaged: a record has the type 200"),
        (STORED.read_bytes() + record(WAIT, bytes(15)), "is damaged: it is too short"),
        (STORED.read_bytes() + record(WAIT, struct.pack("<dd", 1, math.nan)), "is not finite"),
        (STORED.read_bytes().replace(b'"machine"', b'"machina"'), "its facts make no sense"),
    ],
    ids=["newer", "foreign", "no identity", "type", "short", "nan", "facts"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, cause):
    file = tmp_path / "bad.bpstrace"
    file.write_bytes(data)
    with pytest.raises(UsageError, match=rf"bad\.bpstrace .*{cause}"):
        recordings.read(file)
