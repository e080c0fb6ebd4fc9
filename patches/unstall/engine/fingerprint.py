"""A hash of a function's syntax tree, blind to layout, comments, docstrings and the Python version."""

import ast
import hashlib
import inspect
import sys
from types import FunctionType


def fingerprint(function: FunctionType) -> str:
    # From the code object, so that another tool's wrapper counts as a change.
    source = inspect.getsource(function.__code__)
    # A method is indented, and dedenting fails on a string or comment that is not.
    indented = source[0].isspace()
    tree = ast.parse("if True:\n" + source if indented else source)
    definition = next(node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda)))
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition) is not None:
        del definition.body[0]
    return hashlib.sha256(repr(_shape(definition)).encode()).hexdigest()[:12]


def _shape(node: object) -> object:
    if isinstance(node, list):
        return [_shape(item) for item in node]
    if isinstance(node, ast.AST):
        # Each Python release adds fields, which are empty for older syntax.
        fields = [(name, _shape(value)) for name, value in ast.iter_fields(node) if value is not None and value != []]
        return type(node).__name__, fields
    return node


if __name__ == "__main__":
    from unstall.engine.binding import Slot

    for path in sys.argv[1:]:
        print(fingerprint(Slot.find(path).stock_function()), path)
