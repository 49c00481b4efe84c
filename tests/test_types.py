"""What a user's type checker sees. mypy runs once, on `user_script.py`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("user_script.py")
EXPECTED = {
    number: match[1]
    for number, line in enumerate(SCRIPT.read_text(encoding="utf-8").splitlines(), 1)
    if (match := re.search(r"  # ((?:type is|error) .*)", line))
}
# Of the large libraries, only the modules that define Tensor and Module are read, to save time.
CONFIG = """
[mypy]
strict = True
follow_imports = silent
cache_dir = {cache}
[mypy-torch.*,ray.*,gym.*,minari.*,matplotlib.*,numba.*,pettingzoo.*,scipy.*,hypothesis.*,pytest.*]
follow_imports = skip
follow_imports_for_stubs = True
[mypy-torch,torch._C,torch._tensor,torch.nn,torch.nn.modules,torch.nn.modules.module]
follow_imports = silent
"""


def reported(directory):
    """What mypy says of each line, in the words of the script's comments."""
    shutil.copy(SCRIPT, directory)  # in tests/, mypy would take tests/torch for torch
    (directory / "mypy.ini").write_text(CONFIG.format(cache=os.devnull))
    command = [sys.executable, "-m", "mypy", "--no-error-summary", SCRIPT.name]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 1 and not result.stderr, result.stdout + result.stderr
    found = {}
    for number, kind, text in re.findall(r"^\S+?:(\d+): (\w+): (.*)", result.stdout, re.M):
        if kind == "error":
            message, code = re.fullmatch(r"(.*)  \[(.*)\]", text).groups()
            found.setdefault(int(number), []).append((f"error {code}", message))
        elif revealed := re.fullmatch(r'Revealed type is "(.*)"', text):
            name = re.sub(r"\w+\.", "", revealed[1])  # private modules are free to move
            found.setdefault(int(number), []).append((f"type is {name}", text))
    return found


@pytest.mark.slow
@pytest.mark.timeout(400)  # mypy reads torch
def test_each_marked_line_gets_its_type_or_error_and_the_others_none(tmp_path):
    pytest.importorskip("mypy")
    pytest.importorskip("torch")
    found = reported(tmp_path)
    said = {line: [short for short, _ in notes] for line, notes in found.items()}
    assert said == {line: [expected] for line, expected in EXPECTED.items()}, found


def test_the_source_seldom_says_any():
    files = list((Path(__file__).parents[1] / "src").rglob("*.py"))
    count = sum(len(re.findall(r"\bAny\b", file.read_text(encoding="utf-8"))) for file in files)
    assert files and count <= 750
