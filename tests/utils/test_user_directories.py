import getpass
import os
import pwd
import tempfile

import pytest

from medseg_networks.utils.user_directories import configure_cache_home, configure_user_name, create_cache_directory
from tests.helpers import assert_user_error


@pytest.fixture
def fallback_directory(tmp_path, monkeypatch):
    """The user's cache lies below a file, so that not even root can create it."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"medseg-networks-{os.getuid()}"


def test_unwritable_home_falls_back_to_a_private_temporary_directory(fallback_directory):
    assert create_cache_directory() == fallback_directory / "medseg-networks"
    assert fallback_directory.stat().st_mode & 0o077 == 0
    configure_cache_home()
    assert os.environ["XDG_CACHE_HOME"] == str(fallback_directory)
    assert create_cache_directory() == fallback_directory / "medseg-networks"


def test_fallback_directory_that_others_can_read_is_rejected(fallback_directory):
    fallback_directory.mkdir()
    fallback_directory.chmod(0o777)
    with assert_user_error("not a private directory"):
        create_cache_directory()


def test_unknown_uid_gets_a_user_name(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    configure_user_name()
    assert getpass.getuser() == f"uid{os.getuid()}"
