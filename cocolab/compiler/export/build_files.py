"""The files for make and CMake, which serve every network in their folder."""

import os
from pathlib import Path

from cocolab.compiler.export.sources import banner_for, template

# The rules are replaced at each export. They find the networks by their files.
RULES = ("cocolab.mk", "cocolab.cmake")

# These only lead to the rules. They are the user's to change, and are never replaced.
_ENTRANCES = {
    "Makefile": "include cocolab.mk\n",
    "CMakeLists.txt": (
        "cmake_minimum_required(VERSION 3.14)\nproject(cocolab_export C)\ninclude(cocolab.cmake)\n"
    ),
}


def build_files(folder: Path) -> dict[str, bytes]:
    rules = {name: banner_for(name) + template(name) for name in RULES}
    missing = {n: text for n, text in _ENTRANCES.items() if not os.path.lexists(folder / n)}
    return {name: text.encode() for name, text in (rules | missing).items()}
