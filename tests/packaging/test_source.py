"""Conventions of the source tree that no linter checks."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tests.support.paths import ROOT

PACKAGES = ("runtime", "operator")


def modules(*folders: str) -> Iterator[tuple[Path, ast.Module]]:
    """One at a time: the garbage collector would walk all the trees again and again."""
    for file in sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        yield file.relative_to(ROOT), ast.parse(file.read_bytes())


def statements(parent: ast.AST) -> Iterator[ast.AST]:
    """At any depth. Unlike `ast.walk`, it leaves out expressions, which are most of a tree."""
    for field in "body", "orelse", "finalbody", "handlers", "cases":
        for node in getattr(parent, field, ()):
            yield node
            yield from statements(node)


def imported_names(module: ast.Module) -> list[str]:
    names = []
    for node in statements(module):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def is_test_module(name: str) -> bool:
    first, *parts = name.split(".")
    return first == "tests" and any(part == "conftest" or part.startswith("test_") for part in parts)


def type_names(module: ast.Module) -> list[tuple[str, int]]:
    """Each class and type alias, with its line. An alias is a module's variable with a name in CamelCase."""
    names = [(node.name, node.lineno) for node in statements(module) if isinstance(node, ast.ClassDef)]
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                if name.lstrip("_")[:1].isupper() and not name.isupper():
                    names.append((name, node.lineno))
    return names


def test_no_type_name_is_defined_twice() -> None:
    """So that a search for a name finds one thing. A leading underscore does not make a name another."""
    definitions = defaultdict(list)
    for path, module in modules(*PACKAGES):
        for name, line in type_names(module):
            definitions[name.lstrip("_")].append(f"{path}:{line}")
    repeated = [f"{name}: {', '.join(where)}" for name, where in definitions.items() if len(where) > 1]
    assert not repeated, "\n".join(repeated)


def test_every_module_starts_with_a_summary_of_one_line() -> None:
    def has_summary(module: ast.Module) -> bool:
        summary = (ast.get_docstring(module) or "").partition("\n\n")[0]
        return bool(summary) and "\n" not in summary

    lacking = [str(path) for path, module in modules(*PACKAGES) if not has_summary(module)]
    assert not lacking, "\n".join(lacking)


def test_nothing_imports_a_test_module() -> None:
    """What tests share goes in tests/support, or in a fixture."""
    imports = [
        f"{path} imports {name}"
        for path, module in modules("tests", "benchmarks", "scripts")
        for name in imported_names(module)
        if is_test_module(name)
    ]
    assert not imports, "\n".join(imports)
