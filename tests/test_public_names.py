"""Every name that the released manual and notebooks show. Users keep their own copies of those."""

import importlib

NAMES = {
    "cocolab": """RULES Admm AppPlayer Compiled Error EvictionExplorer Graph InliningExplorer Recipe
        RewriteExplorer Rule Workbench apps check_rule compare compile course evaluate fit flops
        higher_is_better hold_zeros load load_dataset load_model lower_is_better masks mlgo papers
        prune search sensitivity simplify sparsity sweep""",
    "cocolab.apps": "App NAMES Yuv load train",
    "cocolab.course": "Lesson isolated play show",
    "cocolab.course.guarding": "patiently",
    "cocolab.course.inner_loops": "cells_figure inner_loop with_inner_loop",
    "cocolab.course.lessons.l03_fusion": "layout_for vector_figure",
    "cocolab.course.lessons.l04_sparsity": "mask_figure speed_figure",
    "cocolab.course.lessons.l05_patterns": "patterns_figure rounds_figure",
    "cocolab.course.lessons.l09_search": "workshop_for",
    "cocolab.course.lessons.l10_policies": "compile_with has_fifos",
    "cocolab.course.listing": "listing traced",
    "cocolab.course.one_layer": "OneLayer timed",
    "cocolab.course.playing": "scaled",
    "cocolab.explore.profile": "profile roofs",
    "cocolab.explore.wootz.space": "Piece configurations_of pieces_of",
    "cocolab.graph": "capture node_flops",
    "cocolab.kernels.layout": "Grid Layout",
    "cocolab.kernels.targets": "target_named",
    "cocolab.lab.mlgo": "LearningCurves",
    "cocolab.lab.plots": "kernel_maps kernels_figure profile_figure",
    "cocolab.measure.quality": "accuracy closeness",
    "cocolab.measure.timing": "race",
    "cocolab.mlgo": """EvictionEnv InliningEnv Policy Unit build_corpus compile_file evaluate
        load_corpus load_policy train""",
    "cocolab.mlgo.teaching.samples": "replayed",
    "cocolab.papers": "Reproduction load names reproduce",
    "cocolab.pruning.muon": "Muon",
    "cocolab.pruning.patterns": "as_masks most_frequent",
    "cocolab.pruning.statistics": "refresh_statistics",
    "cocolab.storage": "Bcrc Blocks Csr Dense Fkw Storage",
    "cocolab.tuning": "without_records",
    "cocolab.zoo": """ModelCard Preprocessing TokenWindows describe load_dataset load_model
        preprocessing_for""",
}


def test_every_released_name_is_where_it_was():
    for home, names in NAMES.items():
        module = importlib.import_module(home)
        assert [name for name in names.split() if not hasattr(module, name)] == [], home
