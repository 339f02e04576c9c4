"""Lets AutoGraph find a lambda's source without parsing its whole file each time.

The tests have thousands of lambdas in long files, so that parsing took a good part of their time. AutoGraph gets the
same node as it would have found, and converts it as usual.
"""

import ast
import functools
import inspect
import linecache

import gast
from tensorflow.python.autograph.pyct import parser

search_whole_file = parser._parse_lambda


@functools.lru_cache(maxsize=64)
def _lambdas_in(source):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]


def parse_lambda(function):
    lines = linecache.getlines(inspect.getsourcefile(function), function.__globals__)
    line = function.__code__.co_firstlineno
    found = [gast.ast_to_gast(node) for node in _lambdas_in("".join(lines)) if node.lineno <= line <= node.end_lineno]
    if len(found) > 1:
        found = [node for node in found if parser._node_matches_argspec(node, function)]
    if len(found) != 1:
        return search_whole_file(function)  # It raises AutoGraph's own error.
    [node] = found
    return parser._without_context(node, lines, node.lineno, node.end_lineno)


def install():
    parser._parse_lambda = parse_lambda
