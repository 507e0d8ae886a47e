"""Serves a model's `nn.Linear` layers with exported winners.

tmabench tune configs/llama-3-8b.toml
tmabench export results/local --out winners
python examples/swap_linear.py winners
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import tmabench


class TunedLinear(nn.Linear):
    """It shares a layer's parameters, under the same names, so checkpoints still load."""

    def __init__(self, layer: nn.Linear, winners: Any) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias, self.winners = layer.weight, layer.bias, winners

    def forward(self, input: Tensor) -> Tensor:
        return self.winners.linear(input, self.weight, self.bias)


def swap_linear_layers(model: nn.Module, winners: Any) -> nn.Module:
    """In place. Subclasses of `nn.Linear` may compute something else, and so are left alone."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, TunedLinear(child, winners))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Run one of Llama-3-8B's MLPs on exported winners.")
    parser.add_argument("export", help="the folder that tmabench export wrote")
    winners = tmabench.load(parser.parse_args().export)

    like = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
    up, down = nn.Linear(4096, 2 * 14336, bias=False, **like), nn.Linear(14336, 4096, bias=False, **like)
    model, x = nn.Sequential(up, nn.GLU(), down), torch.randn(16, 4096, **like)
    with torch.inference_mode():
        before = model(x)
        after = swap_linear_layers(model, winners)(x)
    print(f"Largest difference from Torch: {(after - before).abs().max():.3g}")
    print(f"Calls: {winners.counters}")
    for case in winners.untuned:
        print(f"To cover it too: tmabench tune {case}")


if __name__ == "__main__":
    main()
