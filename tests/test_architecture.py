"""The import order and the directory layout that docs/architecture.md describes."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "fused_peft"

# A module may import from its own component, and from the components of earlier rows.
IMPORT_ORDER = [
    ["_private"],
    ["triton_kernels"],
    ["reference"],
    ["backends"],
    ["bases"],
    ["compat"],
    ["ops"],
    ["ops.householder", "ops.low_rank"],
    ["ops.srsa", "ops.orflex", "ops.gated_mlp"],
    ["layers"],
    ["models.discovery"],
    ["models.patching"],
    ["models.state"],
    ["models"],
    ["serialization"],
    ["integrations"],
    ["__init__"],
    ["verify", "analysis", "trainer"],
    ["recipes"],
    ["cli"],
    ["__main__"],
]
ROW_INDEX = {component: index for index, row in enumerate(IMPORT_ORDER) for component in row}
ONLY_IMPORTS = {"triton_kernels": set(), "compat": {"_private"}}
NEVER_IMPORTS = {"models.state": {"models.patching"}, **{name: {"compat"} for name in ROW_INDEX if name[:3] == "ops"}}

REQUIRED_LIBRARIES = {"fused_peft", "torch", "triton", "safetensors", "numpy", "packaging", *sys.stdlib_module_names}
NETWORK_LIBRARIES = {"huggingface_hub", "http", "httpx", "requests", "socket", "urllib"}


def find_modules():
    """Return each source file by its dotted name inside the package."""
    directories = {"": PACKAGE, "triton_kernels.": PACKAGE / "triton_kernels"}  # a symbolic link, which rglob skips
    return {
        prefix + ".".join(path.relative_to(directory).with_suffix("").parts): path
        for prefix, directory in directories.items()
        for path in directory.rglob("*.py")
    }


MODULES = find_modules()


def iter_imports(node, module, in_function=False):
    """Yield the absolute name of each import, and whether it is deferred to a function call or to type checking."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, in_function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parents = f"fused_peft.{module}".split(".")[: -node.level] if node.level else []
        yield from ((".".join(filter(None, [*parents, node.module, alias.name])), in_function) for alias in node.names)
    is_type_checking = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    for child in ast.iter_child_nodes(node):
        yield from iter_imports(child, module, in_function or is_type_checking or isinstance(node, ast.FunctionDef))


IMPORTS = {name: list(iter_imports(ast.parse(path.read_bytes()), name)) for name, path in MODULES.items()}


def resolve_module(imported_name):
    """Return the key in `MODULES` of the file that defines a name such as ``fused_peft.layers.srsa.SRSAOptions``."""
    parts = imported_name.split(".")[1:]
    prefixes = (parts[:length] for length in range(len(parts), -1, -1))
    return next(n for p in prefixes for n in (".".join(p), ".".join([*p, "__init__"])) if n in MODULES)


def get_component(module):
    return max((name for name in ROW_INDEX if f"{module}.".startswith(f"{name}.")), key=len)


def get_package_imports(module, include_deferred=True):
    names = (name for name, deferred in IMPORTS[module] if include_deferred or not deferred)
    return {resolve_module(name) for name in names if name.split(".")[0] == "fused_peft"} - {module}


def is_import_allowed(importer, imported):
    if importer == imported:
        return True
    if imported in NEVER_IMPORTS.get(importer, ()) or imported not in ONLY_IMPORTS.get(importer, ROW_INDEX):
        return False
    return ROW_INDEX[imported] < ROW_INDEX[importer]


def find_library_imports(components, include_deferred):
    return [
        (module, name.split(".")[0])
        for module, imports in IMPORTS.items()
        for name, deferred in imports
        if module.split(".")[0] in components and (include_deferred or not deferred)
    ]


def test_imports_follow_the_component_order():
    violations = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in get_package_imports(module)
        if not is_import_allowed(get_component(module), get_component(imported))
    ]
    assert not violations


def test_modules_have_no_import_cycle():
    graph = {module: get_package_imports(module, include_deferred=False) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    ("components", "include_deferred"),
    [({"ops", "layers", "models", "serialization"}, True), ({"compat", "cli"}, False)],
    ids=["anywhere", "at import time"],
)
def test_no_optional_library_is_imported(components, include_deferred):
    imports = find_library_imports(components, include_deferred)
    assert imports
    assert not [(module, library) for module, library in imports if library not in REQUIRED_LIBRARIES]


def test_serialization_imports_no_network_library():
    assert not NETWORK_LIBRARIES & {library for _, library in find_library_imports({"serialization"}, True)}


def test_test_directories_mirror_the_source_directories():
    tests = ROOT / "tests"
    test_directories = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    source_directories = {Path(*module.split(".")[:-1]) for module in MODULES}
    assert not test_directories - source_directories - {Path("benchmarks")}
    top_level_directories = {Path(path.parts[0]) for path in source_directories if path.parts}
    assert not top_level_directories - test_directories
