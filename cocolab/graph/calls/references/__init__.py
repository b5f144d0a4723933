"""What each ONNX operator computes, in torch. Importing a module registers its operators."""

from cocolab.graph.calls.references import (  # noqa: F401
    activations,
    attention,
    control,
    convolutions,
    creation,
    detection,
    elementwise,
    indexing,
    normalisation,
    pooling,
    products,
    quantised,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
)
