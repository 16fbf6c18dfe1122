"""Compiles a forward again from its source, with two changes that keep its meaning.

    q = self.q_proj(x)      ->    q = CALL(self.q_proj, x)

    x = a + b
    residual = x            ->    x, residual = ADD_AND_CALL(a, b, self.norm)
    x = self.norm(x)

Those two functions decide at each call whether there is a shorter way.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

CALL, ADD_AND_CALL = "_lanewise_call", "_lanewise_add_and_call"


class Rewritten(NamedTuple):
    code: CodeType
    #: The children that are called through ADD_AND_CALL.
    after_sums: frozenset[str] = frozenset()


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of its functions, lambdas and comprehensions."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested(each)


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _join_sums(body: list[ast.stmt]) -> frozenset[str]:
    children = set()
    for place in reversed(range(len(body))):
        match body[place : place + 3]:
            case [
                ast.Assign([ast.Name(x) as total], ast.BinOp(a, ast.Add(), b)),
                ast.Assign([ast.Name(residual) as kept], ast.Name(source)),
                ast.Assign(
                    [ast.Name(target)],
                    ast.Call(ast.Attribute(ast.Name("self")) as child, [ast.Name(argument)], []),
                ),
            ] if x == source == argument == target != residual:
                targets = ast.Tuple([total, kept], ast.Store())
                joined = ast.Assign([targets], _call(ADD_AND_CALL, a, b, child))
                body[place : place + 3] = [ast.copy_location(joined, body[place])]
                children.add(child.attr)
    return frozenset(children)


class _RouteCalls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name("self")) as child, [x], []):
                if not isinstance(x, ast.Starred):
                    return ast.copy_location(_call(CALL, child, x), node)
        return node


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, since its imports and classes bear on a function's code."""
    module = compile(tree, like.co_filename, "exec", dont_inherit=True)
    place = like.co_name, like.co_firstlineno
    return next((x for x in nested(module) if (x.co_name, x.co_firstlineno) == place), None)


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


@functools.cache
def rewritten(code: CodeType) -> Rewritten:
    """The code stays if its source is missing, or no longer compiles to it."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        is_its_source = _compiled(tree, code) == code
    except (SyntaxError, ValueError):
        is_its_source = False
    for node in ast.walk(tree) if is_its_source else ():
        if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
            after_sums = _join_sums(node.body)
            _RouteCalls().visit(node)
            if new := _compiled(ast.fix_missing_locations(tree), code):
                return Rewritten(new, after_sums)
    return Rewritten(code)
