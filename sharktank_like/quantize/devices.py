"""Where a model is run for calibration."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import torch

from tank_runtime.errors import OptionError

from ..model.config import ModelConfig

#: The references of ops and the rounding of a chunk need about this many bytes for their temporaries.
_WORKSPACE = 4 << 30


def find_device(config: ModelConfig, tokens: int) -> torch.device:
    """Returns torch's GPU, if it has room for a layer, its moments and the activations of all `tokens`."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    layers: dict[str, int] = {}
    for name, (outputs, inputs) in config.matrices().items():
        layer = name.rpartition(".")[0] or name
        layers[layer] = layers.get(layer, 0) + (outputs + config.stacks.get(name, 4) * inputs) * inputs
    needed = 4 * (max(layers.values()) + tokens * config.hidden_size) + _WORKSPACE
    if needed > (free := torch.cuda.mem_get_info()[0]):
        message = "Calibration needs %.0f GB, and the GPU has %.0f GB free. It runs on the CPU."
        logging.getLogger(__name__).warning(message, needed / 1e9, free / 1e9)
        return torch.device("cpu")
    return torch.device("cuda")


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Lets a GPU multiply in TF32, which is several times faster and far finer than any quantized format."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else before)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OptionError(
            "The GPU ran out of memory in calibration. Lower --calibration-length or --calibration-samples, "
            "or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from error
    finally:
        torch.set_float32_matmul_precision(before)
