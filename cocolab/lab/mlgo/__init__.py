"""The widgets of the MLGO notebook. What they show is worked out in `cocolab.mlgo.teaching`."""

from cocolab.lab.mlgo.curves import LearningCurves
from cocolab.lab.mlgo.eviction import EvictionExplorer
from cocolab.lab.mlgo.inlining import InliningExplorer

__all__ = ["EvictionExplorer", "InliningExplorer", "LearningCurves"]
