"""Each part of the package imports only from those before it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import trl_ext

PACKAGE = Path(trl_ext.__file__).parent
# Modules at the top of the package come before all of these.
LAYERS = ["losses", "models", "data", "rewards", "fast", "rl", "report", "trainers", "remote", "cli"]


def imported_layers(path):
    """But for imports that only the type checker makes."""
    tree = ast.parse(path.read_text())
    tree.body = [
        node for node in tree.body if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test))
    ]
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules = [resolve_name("." * node.level + (node.module or ""), package).split(".") for node in imports]
    return {parts[1] for parts in modules if parts[0] == "trl_ext" and len(parts) > 1} & set(LAYERS)


@pytest.mark.parametrize("layer", ["", *LAYERS])
def test_imports_point_one_way(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1] if layer else ())
    paths = [path for path in (PACKAGE / layer).glob("*.py") if path.name != "__main__.py"]
    assert paths and {path.name: found for path in paths if (found := imported_layers(path) - allowed)} == {}
