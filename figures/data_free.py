"""Print what `fashion-vgg` keeps on Fashion-MNIST's test split when it is pruned with no data.

python -m figures.data_free
"""

import time

import torch

import cocolab

WAYS = {
    "magnitude": {"method": "magnitude"},
    "random": {"method": "data-free", "inputs": "random"},
    "fitted": {"method": "data-free", "inputs": "fitted"},
}


def main() -> None:
    dense, example = cocolab.load_model("fashion-vgg"), torch.zeros(1, 1, 28, 28)
    test = cocolab.load_dataset("fashion-mnist", split="test")
    print(f"{len(test):,} pictures, through compiled code; {torch.get_num_threads()} thread(s)\n")
    print("| Network | Top-1 | Points lost | FLOPs | CPU seconds to prune |\n|---|---|---|---|---|")
    usual = cocolab.evaluate(cocolab.compile(dense, example), test)
    print(f"| dense | {usual:.2%} | | | |")
    for name, options in WAYS.items():
        start = time.process_time()
        pruned = cocolab.prune(dense, cocolab.Recipe(), example=example, **options)
        seconds = time.process_time() - start
        top = cocolab.evaluate(cocolab.compile(pruned, example), test)
        fewer = cocolab.flops(dense, example) / cocolab.flops(pruned, example)
        lost = 100 * (usual - top)
        print(f"| {name} | {top:.2%} | {lost:.2f} | {fewer:.2f}x fewer | {seconds:.1f} |")


if __name__ == "__main__":
    main()
