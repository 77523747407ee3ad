"""The token's file. test_strangers.py and test_external_launchers.py have the jobs."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from byteps_like import ConfigError
from byteps_like._config.settings import Settings
from byteps_like._config.token import job_token


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".byteps_like_token"


def save(file, data, mode=0o600):
    file.write_bytes(data)
    file.chmod(mode)


def assert_is_refused(text):
    with pytest.raises(ConfigError, match=f"{text}.* the same secret in BYTEPS_JOB_TOKEN"):
        job_token(Settings())


def test_roles_that_race_get_one_token_that_only_their_user_can_read(file):
    barrier = threading.Barrier(16, timeout=60)

    def race(_):
        barrier.wait()
        return job_token(Settings())

    former = os.umask(0)
    try:
        with ThreadPoolExecutor(16) as threads:
            (token,) = set(threads.map(race, range(16)))
    finally:
        os.umask(former)
    assert len(token) == 64 and file.read_text() == f"{token}\n"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert list(file.parent.iterdir()) == [file]
    file.unlink()
    assert job_token(Settings()) != token


def test_the_variable_needs_no_file(file):
    assert job_token(Settings(token="given")) == "given"
    assert not file.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(file, encoding):
    for end in ("", "\n", "\r\n", " \n\n"):
        save(file, f"a long secret{end}".encode(encoding))
        assert job_token(Settings()) == "a long secret"


@pytest.mark.parametrize(
    ("data", "mode", "text"),
    [
        (b"", 0o600, "is empty"),
        (b"\xef\xbb\xbf\r\n", 0o600, "is empty"),
        (b"secret", 0o640, "is open to other users. Run `chmod 600"),
        (b"secret", 0o602, "is open to other users"),
        (b"\x80\x81\x82\x83", 0o600, "is not text"),
        (b"x" * 5000, 0o600, "has more than 4096 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_and_left_as_it_is(file, data, mode, text):
    save(file, data, mode)
    assert_is_refused(text)
    assert file.read_bytes() == data


def test_what_is_no_file(file):
    os.mkfifo(file, 0o600)
    assert_is_refused("is no regular file")
    file.unlink()
    file.symlink_to("nowhere")
    assert_is_refused("cannot be made or read")


def test_another_users_file(as_root, file):
    save(file, b"planted")
    os.chown(file, 65534, -1)
    assert_is_refused("belongs to another user")
    os.chown(file.parent, 65534, -1)  # As a home that is mounted into a container.
    assert job_token(Settings()) == "planted"


def test_a_home_that_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "")
    assert_is_refused("there is no home folder")
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    assert_is_refused("cannot be made or read: No such file")
