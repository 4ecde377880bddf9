"""Greedy generation from an export, with `iree.runtime` alone. docs/export.md describes what it calls."""

import argparse
import json
from pathlib import Path

import iree.runtime as rt
import numpy as np

HAL = rt.HalElementType
ELEMENTS = {"f32": (HAL.FLOAT_32, 4), "f16": (HAL.FLOAT_16, 2), "bf16": (HAL.BFLOAT_16, 2)}
ELEMENTS |= {"fp8_fn": (HAL.FLOAT_8_E4M3_FN, 1), "fp8_fnuz": (HAL.FLOAT_8_E4M3_FNUZ, 1)}


class Host:
    def __init__(self, bundle, vmfb, driver, pages):
        self.model = json.loads(Path(bundle, "manifest.json").read_text())["model"]
        assert self.model["interface_version"] == 1
        config, parameters = rt.Config(driver), rt.ParameterIndex()
        parameters.load(str(Path(bundle, "params.irpa")))
        self.device, instance = config.device, config.vm_instance
        *_, self.module = rt.load_vm_modules(
            rt.create_io_parameters_module(instance, parameters.create_provider(scope="model")),
            rt.create_hal_module(instance, self.device),
            rt.VmModule.copy_buffer(instance, Path(vmfb).read_bytes()),
            config=config,
        )
        self.pages, self.caches = pages, [self.cache(pages, **each) for each in self.model["caches"]]

    def cache(self, pages, page_elements, dtype):
        element, size = ELEMENTS[dtype]
        memory = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        buffer = self.device.allocator.allocate_buffer(*memory, pages * page_elements * size)
        return rt.HalBufferView(buffer, [pages, page_elements], element)

    def download(self, logits):
        """Does what `logits.to_host()` does, which fails on some Vulkan drivers."""
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage, source = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING, logits._buffer_view
        staging = self.device.allocator.allocate_buffer(memory, usage, source.byte_length)
        self.device.queue_copy(
            source.get_buffer(), staging, [], [(done := self.device.create_semaphore(0), 1)]
        )
        done.wait(1)
        return staging.map().asarray(logits.shape, np.dtype(np.float32)).copy()

    def generate(self, prompt, count):
        page_size = self.model["pools"][0]["page_size"]
        parts = sum(pool["parts"] for pool in self.model["pools"] if pool["kind"] != "recurrent")
        # The program does not check its token ids or page ids.
        assert all(0 <= token < self.model["vocab_size"] for token in prompt), "A token is out of range."
        assert len(prompt) + count <= (self.pages - 1) * page_size, "The cache needs more pages."
        tokens, start = list(prompt), 0
        for _ in range(count):
            rows = [[tokens[at], at, 0, -1, len(tokens)] for at in range(start, len(tokens))]
            pages = range(parts, parts * (1 + -(-len(tokens) // page_size)))  # Page 0 is for padding.
            batch, start = [np.array(each, np.int32) for each in (rows, pages, [len(rows) - 1])], len(tokens)
            tokens.append(int(self.download(self.module.step(*batch, *self.caches, 0)).argmax()))
        return tokens[len(prompt) :]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("vmfb")
    parser.add_argument("prompt", help="token ids, as in 1,2,3")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--driver", default="local-task")
    parser.add_argument("--pages", type=int, default=64)
    args = parser.parse_args()
    host = Host(args.bundle, args.vmfb, args.driver, args.pages)
    print(*host.generate([int(token) for token in args.prompt.split(",")], args.tokens), sep=",")
