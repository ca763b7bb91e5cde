"""The source keeps to docs/architecture.md."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest
from support import REPO, run_script

PACKAGE = REPO / "shmloader"
MODULES = {
    ".".join(path.relative_to(REPO).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")
}
ROWS = [  # from the top; any other module is below them all
    {"__init__", "__main__", "startup", "cli", "torch", "loader", "sequential"},
    {"epoch"},
    {"pipeline"},
    {"prefetch"},
    {"batch", "cache", "datasets", "hooks", "transforms"},
    {"imaging", "storage", "memory", "rng", "diagnostics"},
]


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from {base, *(f"{base}.{name.name}" for name in node.names)} & MODULES.keys()


def depth(module):
    return next((n for n, row in enumerate(ROWS) if module.split(".")[1] in row), len(ROWS))


def test_imports_go_one_way():
    graph = {module: set(imported_by(module)) for module in MODULES}
    assert [(a, b) for a in graph for b in graph[a] if depth(b) < depth(a)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_one_module_has_calls_that_only_linux_has():
    linux = r'"/(proc|sys)/|sched_|memfd|prctl|posix_fa|MADV_|MSG_NOSIGNAL|epoll|O_TMPFILE'
    assert [m for m, path in MODULES.items() if re.search(linux, path.read_text())] == [
        "shmloader.system"
    ]


@pytest.mark.parametrize("options", ["backend='thread'", "", "multiprocessing_context='fork'"])
@pytest.mark.slow
def test_it_runs_without_those_calls(folder, tmp_path, options):
    """A stand-in for macOS, in a fresh interpreter's workers too."""
    (tmp_path / "sitecustomize.py").write_text(
        "import mmap, os, select, socket, shmloader.system as system\n"
        "system.LINUX, system.NO_SIGPIPE, system.ctypes = False, 0, None\n"
        "for module in (mmap, os, socket):\n"
        "    for name in dir(module):\n"
        "        if name.startswith(('sched_', 'memfd', 'posix_fa', 'MADV_', 'MSG_NOSIGNAL')):\n"
        "            delattr(module, name)\n"
    )
    out = run_script(
        f"""
        assert not hasattr(os, "posix_fallocate")
        dataset = ImageFolder(sys.argv[1], augment())
        loader = DataLoader(dataset, 4, True, cache="1GB", {options})
        assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 4, True), 2)
        print(loader.stats().cache_hits)
        """,
        folder,
        prefix=["env", f"PYTHONPATH={tmp_path}:{REPO}:{REPO / 'tests'}"],
    )
    assert out == "23\n"
