"""Biased MLPs in fp8 with power-of-two scales: `python examples/mlp_stack.py BUNDLE`."""

import sys

import torch
from torch import nn


class MlpStack(nn.Module):
    def __init__(self, width=512, layers=4):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )
            for _ in range(layers)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def example(rows=256, width=512, layers=4):
    torch.manual_seed(0)
    return MlpStack(width, layers).eval(), (torch.randn(rows, width),)


if __name__ == "__main__":
    import tank_export
    import tank_runtime

    module, (x,) = example()
    compiled = tank_runtime.load_module(tank_export.build_module(module, (x,), sys.argv[1], quant="fp8-pow2"))
    wanted = module(x).detach()
    print("relative error:", float((torch.from_numpy(compiled(x.numpy())) - wanted).norm() / wanted.norm()))
