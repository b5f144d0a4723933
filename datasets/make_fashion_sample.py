"""Make the bundled `fashion-mnist-sample`: the first pictures of each split, unchanged.

python datasets/make_fashion_sample.py
"""

import numpy as np

from cocolab.zoo.data import fashion_mnist

PICTURES = 2000


def main() -> None:
    arrays = {}
    for split in fashion_mnist.FILES:
        pixels, labels = fashion_mnist.read(*fashion_mnist.locate(split))
        arrays[f"{split}_pixels"], arrays[f"{split}_labels"] = pixels[:PICTURES], labels[:PICTURES]
    np.savez_compressed(fashion_mnist.SAMPLE, **arrays)


if __name__ == "__main__":
    main()
