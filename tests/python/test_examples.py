"""Each example checks its own result."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "python").glob("*.py"))
assert EXAMPLES


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys):
    if "import gguf" in path.read_text():
        pytest.importorskip("gguf")
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
