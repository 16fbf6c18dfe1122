"""Writes lanewise/__init__.pyi, so that type checkers see the functions of the core's registry.

The build runs it:  python write_stub.py <the built _core> <the stub>
"""

import ast
import importlib.util
import sys
from pathlib import Path
from typing import Any

#: By a parameter's kind. Tensors are of any library, and a scalar may be a tensor too.
ANNOTATIONS = {"rounding": "str | None", "flag": "bool", "word": "str"}


def import_package(core: str) -> Any:
    """The package beside this file, with a native module that need not be in its place yet."""
    spec = importlib.util.spec_from_file_location("lanewise._core", core)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return importlib.import_module("lanewise")


def declaration(function: Any) -> str:
    parameters = [
        f"{p['name']}: {ANNOTATIONS.get(p['kind'], 'Any')}"
        + (f" = {p['default']!r}" if "default" in p else "")
        for p in function._parameters
    ]
    if not function._in_place:
        parameters.insert(function._positional, "*")
        parameters.append("out: Any = None")
    result = "Any" if function._results <= 1 else f"tuple[{', '.join(['Any'] * function._results)}]"
    header = f"def {function.__name__}({', '.join(parameters)}) -> {result}:"
    return f'{header}\n    """{function._summary}"""'


def stub(package: Any) -> str:
    source = ast.parse(Path(package.__file__).read_text())
    lines = [
        "# Written by the build, with python/write_stub.py.",
        "from typing import Any",
        *(ast.unparse(node) for node in source.body if isinstance(node, ast.ImportFrom)),
        "__version__: str",
        f"__all__ = {package.__all__!r}",
        *map(declaration, package._operation.FUNCTIONS.values()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(stub(import_package(sys.argv[1])))
