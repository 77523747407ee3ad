"""Lists of hosts: the ways in which people write them, and the errors for unclear ones."""

import pytest
from byteps_like._launcher.hostfile import Host, fill, parse_lines, parse_list, read_file

from byteps_like import ConfigError

PLAIN = "gpu-1 slots=2\n10.0.0.2 slots=1\n"


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{PLAIN}".encode("utf-16-be"),
        PLAIN.replace("\n", "\r").encode(),
        "# Größe\n\n\tGPU-1\tSLOTS = 2 # two\n  \n10.0.0.2".encode("cp1252"),
        b"gpu-1:2\n10.0.0.2:1\n",
        b"gpu-1 : 2, 10.0.0.2,\n",
        b"gpu-1\n10.0.0.2\nGpu-1\n",
        b"gpu-1 2\n10.0.0.2 max-slots=1\n",
        b"gpu-1:2 slots=2 max_slots=8\n10.0.0.2\n",
    ],
)
def test_files_as_people_save_them(data):
    assert parse_lines("hosts", data) == [Host("gpu-1", 2), Host("10.0.0.2", 1)]


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("first_line", ["", "# A comment\n"])
def test_another_encoding_is_named_as_the_cause(encoding, first_line):
    with pytest.raises(ConfigError, match="it is not UTF-8 text"):
        parse_lines("hosts", (first_line + PLAIN).encode(encoding))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a", "a is named before too"),
        ("A slots=2", "a is named before too"),
        ("b:22", "22 may be a port"),
        ("b:2222", "2222 may be a port"),
        ("b:2 slots=4", "gives its slots twice, as 2 and as 4"),
        ("b slots=0", "slots must be a whole number"),
        ("b slots=two", "slots must be a whole number"),
        ("b:", "slots must be a whole number"),
        ("b slots=4 max_slots=2", "more slots than its max_slots"),
        ("b c", "each host on its own line"),
        ("b,4", "'4' is no host name"),
        ("b[1-4]", "is no host name"),
        ("-oProxyCommand=id", "is no host name"),
        ("-u@b", "is no host name"),
        ("$(id)", "is no host name"),
        ("b;id", "is no host name"),
    ],
)
def test_what_is_unclear_gets_its_line_and_cause(line, cause):
    with pytest.raises(ConfigError, match=f"^hosts, line 3: .*{cause}"):
        parse_lines("hosts", f"a:2\r\n\r\n{line}\r\n".encode())


def test_users_ports_and_addresses():
    assert parse_list("-H", "Ann@a:2,[fd00::1]:3,fd00::2") == [
        Host("a", 2, user="Ann"),
        Host("fd00::1", 3),
        Host("fd00::2"),
    ]
    assert parse_lines("f", b"a port=22 slots=22\na port=23") == [
        Host("a", 22, 22),
        Host("a", 1, 23),
    ]
    assert parse_lines("f", b"a:22\nb", "port") == [Host("a", port=22), Host("b")]


def test_ranks_fill_the_first_hosts():
    assert fill(parse_list("-H", "a:2,b:4,c"), 3) == [Host("a", 2), Host("b", 1)]


def test_files_that_name_no_host(tmp_path):
    (tmp_path / "empty").write_text("# none\n")
    for name, cause in (("empty", "names no host"), ("absent", "No such"), (".", "Is a directory")):
        with pytest.raises(ConfigError, match=cause):
            read_file(tmp_path / name)
