"""A hash of a function's syntax tree, blind to layout, comments, docstrings, annotations and the Python version."""

import ast
import hashlib
import inspect
from typing import Any

_IGNORED_FIELDS = ("annotation", "returns")


def fingerprint(function: Any) -> str:
    wrappers = 0
    while hasattr(function, "__wrapped__"):
        function, wrappers = function.__wrapped__, wrappers + 1
    source = inspect.getsource(function)
    # A method is indented, and dedenting fails on a string or comment that is not.
    tree = ast.parse("if True:\n" + source if source[0].isspace() else source)
    definition = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if definition is None or wrappers > len(definition.decorator_list):
        return "changed by another tool"
    if ast.get_docstring(definition) is not None:
        del definition.body[0]
    return hashlib.sha256(repr(_shape(definition)).encode()).hexdigest()[:12]


def _shape(node: object) -> object:
    if isinstance(node, list):
        return [_shape(item) for item in node]
    if isinstance(node, ast.AST):
        # Each Python release adds fields, which are empty for older syntax.
        fields = [(name, value) for name, value in ast.iter_fields(node) if value is not None and value != []]
        return type(node).__name__, [(name, _shape(value)) for name, value in fields if name not in _IGNORED_FIELDS]
    return node
