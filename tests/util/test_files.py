import errno
import os
import subprocess
import sys

import pytest

from trajkit._util.files import atomic_directory, atomic_write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def test_a_streamed_file_replaces_the_old_one_only_at_the_end(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    blocks = [bytes([index]) * (3 << 20) for index in range(4)]  # past the first early writeback
    with atomic_write(path) as file:
        for block in blocks:
            file.write(block)
            assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"".join(blocks)
    assert path.stat().st_mode & 0o777 == 0o640
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError("the body's own message")])
def test_a_failure_leaves_the_old_file_and_keeps_its_error(path, error):
    path.write_bytes(b"old")
    with pytest.raises(type(error)) as raised, atomic_write(path) as file:
        file.write(b"new")
        raise error
    assert raised.value is error
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


def test_a_system_error_names_the_path_that_was_given(path):
    path.touch()
    with pytest.raises(OSError) as raised, atomic_write(path / "a" / "b"):
        pass
    assert (raised.value.errno, raised.value.filename) == (errno.ENOTDIR, str(path / "a" / "b"))


def test_without_overwrite_the_first_to_finish_wins(path):
    with atomic_write(path, overwrite=False) as slow:
        slow.write(b"slow")
        with atomic_write(path, overwrite=False) as quick:
            quick.write(b"quick")
    assert path.read_bytes() == b"quick"
    assert os.listdir(path.parent) == [path.name]


def test_a_named_temporary_left_by_a_kill_is_reused(path):
    leftover = path.with_name("leftover")
    leftover.write_bytes(b"half of a longer file")
    with atomic_write(path, temporary=leftover) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"
    assert not leftover.exists()


def test_a_directory_appears_whole_or_not_at_all(path):
    with pytest.raises(ZeroDivisionError), atomic_directory(path, build_in=path.parent) as building:
        os.mkdir(os.path.join(building, "part"))
        raise ZeroDivisionError
    assert os.listdir(path.parent) == []
    with atomic_directory(path, build_in=path.parent) as building:
        os.mkdir(os.path.join(building, "part"))
        assert not path.exists()
    assert (os.listdir(path.parent), os.listdir(path)) == ([path.name], ["part"])


def test_a_private_files_successor_is_private_from_the_start(path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    for target, like in (path, None), (path.with_name("rows"), path):
        with atomic_write(target, like=like):
            assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o600}
        assert target.stat().st_mode & 0o777 == 0o600


def test_a_write_removes_what_killed_writers_left_and_spares_the_living(path):
    code = """if True:
        import os, sys
        from trajkit._util.files import atomic_directory, atomic_write
        with atomic_write(sys.argv[1] + "/a"), atomic_directory("b", build_in=sys.argv[1]):
            os._exit(0)
    """
    with atomic_write(path) as living:
        subprocess.run([sys.executable, "-c", code, path.parent], check=True)
        assert len(os.listdir(path.parent)) == 4
        with atomic_write(path.with_name("other")):
            living.write(b"whole")
    assert sorted(os.listdir(path.parent)) == ["data", "other"] and path.read_bytes() == b"whole"
