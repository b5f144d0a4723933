"""The tree stays readable, and the manual points into it. `lint-imports` checks the layers."""

from collections import Counter
from pathlib import Path

import grimp
import networkx

ROOT = Path(__file__).parent.parent
LARGEST_CIRCLE, MOST_LOOSE_FILES = 6, 24


def test_no_import_circle_is_large():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules = grimp.build_graph("cocolab", cache_dir=None)
    imports = networkx.DiGraph(
        {name: modules.find_modules_directly_imported_by(name) for name in modules.modules}
    )
    assert imports.has_edge("cocolab.compiler.flags", "cocolab.mlgo.allocating")  # a deferred one
    circles = networkx.strongly_connected_components(imports)
    assert [sorted(circle) for circle in circles if len(circle) > LARGEST_CIRCLE] == []


def test_no_folder_of_code_is_crowded():
    files = (file for top in ("cocolab", "tests", "figures") for file in (ROOT / top).rglob("*.py"))
    counts = Counter(file.parent for file in files)
    assert {folder: n for folder, n in counts.items() if n > MOST_LOOSE_FILES} == {}
