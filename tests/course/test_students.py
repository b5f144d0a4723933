"""Whose a submitted file is."""

import json

import pytest

from cocolab.course.grading.submissions import submissions_in

SEVEN, EIGHT = "07-vectors-and-registers", "08-tiling-and-tuning"
ATTEMPT = "attempt_2025-03-01-10-15-00"


@pytest.fixture
def sort(tmp_path):
    """Gives the submissions and the warnings. A name says if its notebook is of lesson 8."""

    def call(*names):
        for name in names:
            answer = "eight" if "08" in name or "lesson8" in name else "seven"
            cells = [{"cell_type": "code", "source": f"def {answer}(): 'Zoë'"}]
            (path := tmp_path / "inbox" / name).parent.mkdir(parents=True, exist_ok=True)
            notebook = json.dumps({"cells": cells}, ensure_ascii=False)
            text = notebook if ".ipynb" in name or name.endswith(".json") else "{ prose"
            path.write_text(text, "cp1252" if name.endswith(".txt") else "utf-8")
        warnings = []
        found = submissions_in(tmp_path / "inbox", {7: ["seven"], 8: ["eight"]}, warnings.append)
        return found, " ".join(warnings)

    return call


@pytest.mark.parametrize(
    "owners",
    [
        {"CS301_lesson7_ada": "ada", "CS301_lesson7_bob": "bob", "CS301_lesson8_bob": "bob"},
        {"cs-301-ada-hw7": "ada", "cs-301-bob-hw7 (1)": "bob"},
        {"cs_301_2025_ada": "ada", "cs_301_2025_bob": "bob"},
        {f"cs_301_{n}_lesson7": f"cs_301_{n}" for n in (1001, 1002, 1003)},
        {f"Copy of {SEVEN} - Ada B": "Ada B", f"Copy of {SEVEN} - Bob": "Bob"},
        {f"Kopie von {SEVEN}.ipynb - Ada": "Ada", f"Kopie von {SEVEN}.ipynb - Bob": "Bob"},
        {"Copy_of_07_vectors_and_registers_ada": "ada", f"bob_{SEVEN}-Copy1": "bob"},
        {f"Week 3 Homework 1_{user}_{ATTEMPT}_{SEVEN}": user for user in ("ada", "bob")},
        {f"HW_1_ada_li_{ATTEMPT}_x": "ada_li", f"Tiling_ada_li_{ATTEMPT}_{EIGHT}": "ada_li"},
        {f"user_123_456_{SEVEN}": "user_123", f"user_123_457_x_{EIGHT}": "user_123"},
        {f"li_LATE_123_4567_{SEVEN}-1": "li_123", "li_124_4568_mine": "li_124"},
        {"Ada B_12_assignsubmission_file/x": "Ada B_12", "Bo_3_assignsubmission_file_x": "Bo_3"},
        {"ada_07": "ada", "ada_08": "ada", "bob_07": "bob"},
        {"ada_lesson7_final": "ada", "ada-Lesson 8_lesson8": "ada", "bob_lesson7": "bob"},
        {"student_1": "student_1", "student_2": "student_2"},
        {f"hw123_{SEVEN}": "hw123", f"hw456_{SEVEN}": "hw456"},
        {"राम_lesson7": "राम", "रीमा_lesson7": "रीमा"},
        {f"ada_b_{SEVEN} (1)": "ada_b"},
        {"adalesson7": "ada", "adalesson8": "ada"},
        {SEVEN: "inbox", EIGHT: "inbox"},
    ],
    ids=lambda owners: next(iter(owners)),
)
def test_whose_a_notebook_is(sort, owners):
    found, warnings = sort(*(f"{name}.ipynb" for name in owners), "__MACOSX/x.ipynb")
    assert not warnings
    assert owners == {
        notebook.name.removesuffix(".ipynb"): student
        for student, submission in found.items()
        for notebooks in submission.notebooks.values()
        for notebook in notebooks
    }


@pytest.mark.parametrize(
    ("names", "students", "doubt"),
    [
        ([f"Ada_{SEVEN}", f"ada_{EIGHT}"], ["Ada"], "ada is taken as the same"),
        (["ada_lesson7", "ada_lesson7_new"], ["ada", "ada_new"], "same student as ada_new"),
        (["ada_lesson7_x", "ada_lesson8_y"], ["ada_x", "ada_y"], "same student as ada_y"),
        ([SEVEN, f"{SEVEN} (1)"], [f"{SEVEN} (1).ipynb", f"{SEVEN}.ipynb"], "does not say whose"),
        (["all/ada", "all/bob"], ["all"], "all/ada.ipynb, all/bob.ipynb, taken as one"),
    ],
)
def test_a_doubt_is_said_aloud_and_kept_in_the_notes(sort, names, students, doubt):
    found, warnings = sort(*(f"{name}.ipynb" for name in names))
    assert list(found) == students
    assert doubt in warnings and doubt in " ".join(found[students[0]].notes)


def test_a_notebook_is_known_by_its_contents(sort):
    found, _ = sort(f"ada_{SEVEN}.ipynb.json", f"bob_{SEVEN}.ipynb.txt", "cy/work.json")
    assert {name: each.notebooks[7][0].cells for name, each in found.items()} == {
        name: ["def seven(): 'Zoë'"] for name in ("ada", "bob", "cy")
    }


def test_no_file_is_passed_over_without_a_note(sort):
    others = {"ada": "ada.pdf", "bob": "bob_lesson7.py", "cy": "cy/photo.png", "di": "di.tar.gz"}
    found, warnings = sort("ada_lesson7.ipynb", "README.md", "lesson7.pdf", *others.values())
    assert list(found) == list(others)
    assert all(name in found[student].notes[0] for student, name in others.items())
    assert "README.md, lesson7.pdf" in warnings
