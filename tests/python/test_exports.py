"""The library exports what its public headers declare, as Clang reads them, and nothing else."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import lanewise as lw

INCLUDE = Path(__file__).parents[2] / "include"


def output(*command, given=""):
    return subprocess.run(command, input=given, text=True, capture_output=True, check=True).stdout


def demangled(names, *options):
    """This also gives one name to the several symbols of a constructor or destructor."""
    return output("c++filt", *options, given="\n".join(names)).splitlines()


def walk(node, scope=()):
    """The declarations outside templates and functions' bodies, each with its whole name."""
    scope = (*scope, node.get("name", ""))
    yield node | {"name": "::".join(scope)}
    if node["kind"] in ("NamespaceDecl", "CXXRecordDecl"):
        for inner in node.get("inner", []):
            yield from walk(inner, scope)


@pytest.fixture(scope="module")
def library():
    build = os.environ.get("LANEWISE_BUILD") or pytest.skip("make test names the build folder")
    return Path(build, "liblanewise.so")


@pytest.fixture(scope="module")
def exported(library):
    return output("nm", "-D", "--defined-only", "-j", library).split()


@pytest.fixture(scope="module")
def declarations():
    clang = shutil.which("clang++") or pytest.skip("needs Clang")
    source = "".join(f'#include "{header}"\n' for header in sorted(INCLUDE.glob("lanewise/*.h")))
    dump = ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=lanewise"]
    options = ["-xc++", "-std=c++20", "-fsyntax-only", f"-I{INCLUDE}", *dump]
    trees = re.findall(r"(?ms)^\{$.*?^\}$", output(clang, *options, "-", given=source))
    return [node for tree in trees for node in walk(json.loads(tree))]


def needs_the_library(node):
    has_body = any(inner.get("kind") == "CompoundStmt" for inner in node.get("inner", []))
    marks = {"isImplicit", "explicitlyDefaulted", "explicitlyDeleted", "pure", "init"}
    return "mangledName" in node and not has_body and not marks & node.keys()


def symbols(declarations):
    return set(demangled(node["mangledName"] for node in declarations if "mangledName" in node))


def test_nothing_public_is_missing(declarations, exported):
    needed = symbols(filter(needs_the_library, declarations))
    needed -= symbols(node for node in declarations if not needs_the_library(node))
    assert "lanewise::Tensor::size() const" in needed
    needed |= {"vtable for lanewise::Host", "typeinfo for lanewise::ValueError"}
    assert sorted(needed - set(demangled(exported))) == []


def test_nothing_internal_leaks(declarations, exported):
    public = symbols(declarations)
    classes = {node["name"] for node in declarations if node.get("completeDefinition")}

    def owner(name):
        """The compiler adds members, instances of templates and tables to a class."""
        _, is_table, described = name.partition(" for ")
        return described if is_table else name.partition("<")[0].rpartition("::")[0]

    pairs = zip(demangled(exported), demangled(exported, "--no-params"), strict=True)
    assert [
        whole for whole, name in pairs if whole not in public and owner(name) not in classes
    ] == []


def test_the_soname_has_the_minor_version(library):
    version = lw.__version__.rpartition(".")[0]
    assert f"Library soname: [liblanewise.so.{version}]" in output("readelf", "-d", library)
