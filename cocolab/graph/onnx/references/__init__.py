"""What each ONNX operator computes, in torch. Importing a module registers its operators."""

from cocolab.graph.onnx.references import (  # noqa: F401
    activations,
    control,
    convolutions,
    creation,
    elementwise,
    indexing,
    normalisation,
    pooling,
    products,
    reductions,
    sequences,
    shapes,
)
