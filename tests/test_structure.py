"""The tree stays readable, and the manual points into it. `lint-imports` checks the layers."""

import importlib
import operator
import re
from collections import Counter
from pathlib import Path

import grimp
import networkx

ROOT = Path(__file__).parent.parent
LARGEST_CIRCLE, MOST_LOOSE_FILES = 6, 24
USERS_FILES = ("file.py", "net.py")  # in examples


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


def test_the_source_files_that_the_manual_and_the_notebooks_name_exist():
    tops = ("cocolab", "tests", "figures", "datasets")
    sources = "".join(f"{path.as_posix()}\n" for top in tops for path in (ROOT / top).rglob("*.py"))
    pages = [*ROOT.glob("*.md"), *ROOT.glob("d*/*.md"), *ROOT.glob("notebooks/**/*.ipynb")]
    named = {
        (page.name, name)
        for page in pages
        for name in re.findall(r"`([\w/]+\.py)`", page.read_text())
        if name not in USERS_FILES
    }
    assert len(named) > 100
    assert {(page, name) for page, name in named if f"/{name}\n" not in sources} == set()


def test_the_reading_paths_name_what_their_files_hold(capsys):
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| `([\w/]+)\.py` \| (`.+?`) \|", page, re.MULTILINE)
    assert len(rows) > 30
    for path, names in rows:
        module = importlib.import_module(f"cocolab.{path.replace('/', '.')}")
        operator.attrgetter(*re.findall(r"`(.+?)`", names))(module)

    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    assert type(example["plan"].kernels[1]).__name__ == "Convolution"
    assert re.search(r"fmadd|fmla|mulps", capsys.readouterr().out)
