"""Plain torch modules, compiled for the CPU."""

from torch import nn
from torch.export import Dim

import tank_export
import tank_runtime

TWO_AXES = ({0: Dim("batch"), 1: Dim("tokens")},)


def compiled(folder, module, args, **options):
    return tank_runtime.load_module(tank_export.build_module(module, args, folder, target="cpu", **options))


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
