"""transformers' own model for a checkpoint, with no weights in it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from tank_runtime.errors import SourceError, TankError

from ..source import Source

#: transformers would build any number of layers before tank's own limits apply.
_LAYER_COUNTS, _MOST_LAYERS = (
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"),
    1024,
)


class Refusal(Exception):
    """tank cannot reproduce the model. `refusing` adds the module that was running, unless one is given."""

    def __init__(self, reason: str, module: str | None = None) -> None:
        super().__init__(reason)
        self.module = module


@contextlib.contextmanager
def refusing(source: Source, model: nn.Module | None = None) -> Iterator[None]:
    """Runs transformers' code quietly, and turns whatever it raises into a message that names the module."""
    logging.disable(max(logging.WARNING, disabled := logging.root.manager.disable))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except TankError:
        raise
    except Exception as error:
        kind = source.config.values["model_type"]
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
        if model is None:
            raise SourceError(f"{source}: transformers cannot build this {kind} model: {reason}.") from error
        if "data-dependent" in reason or ".item()" in reason:
            reason = "it branches on, or takes a size from, a position or a tensor's values"
        paths = {id(module): path for path, module in model.named_modules()}
        running = (
            paths.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        path = getattr(error, "module", None) or ["", *filter(None, running)][-1]
        module = f"{path} ({type(model.get_submodule(path)).__name__})" if path else type(model).__name__
        raise SourceError(
            f"{source}: tank cannot run transformers' {kind} model. In {module}, {reason}."
        ) from error
    finally:
        logging.disable(disabled)


def empty_model(source: Source) -> Any:
    """Returns the model in f32. Its parameters hold no data, and its buffers have their values."""
    fields, trusted = source.config, source.code.trusted
    for table, key in itertools.product((fields, fields.table("text_config")), _LAYER_COUNTS):
        if isinstance(count := table.values.get(key), int) and count > _MOST_LAYERS:
            raise table.error(key, f"is {count}, and must be at most {_MOST_LAYERS}")
    with refusing(source):
        config = transformers.AutoConfig.from_pretrained(source.path, trust_remote_code=trusted)
        # The weights reach the model's code unquantized.
        vars(config).pop("quantization_config", None)
        with nn.modules.module.register_module_parameter_registration_hook(_without_data):
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trusted, dtype=torch.float32, attn_implementation="eager"
            )
    own = type(model).__name__
    named = fields.get("architectures", tuple[str, ...], ())
    if named and own.lower() not in map(str.lower, named):
        raise fields.error("architectures", f"names {named[0]}, but tank runs only {own}")
    return model.eval()


def _without_data(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """One that has none already is being tied to another, and must stay the same object."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def decoder_layers(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that transformers treats as layers, other than those inside another, by path."""
    whole = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    whole |= {
        type(each[0]).__name__
        for each in model.modules()
        if isinstance(each, nn.ModuleList) and len(each) == count and not whole
    }
    layers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_layer = (
            isinstance(module, transformers.GradientCheckpointingLayer) or type(module).__name__ in whole
        )
        if (
            is_layer
            and path.rpartition(".")[2].isdigit()
            and not path.startswith(tuple(f"{p}." for p in layers))
        ):
            layers[path] = module
    return layers


def path_of(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, each in model.named_modules() if each is module)


def head_path(model: Any) -> str:
    return path_of(model, model.get_output_embeddings())


def use_implementation(model: Any, name: str, experts: str) -> None:
    """Submodules may have copies of the config, and each reads its own."""
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = name, experts


def put(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Replaces a parameter or a buffer with any tensor."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    (module._parameters if own in module._parameters else module._buffers)[own] = tensor  # type: ignore[assignment]


class CacheStandIn(transformers.DynamicCache):
    """A cache that says it holds `length` tokens and holds none. The attention function supplies them."""

    def __init__(self, model: Any, length: Any) -> None:
        super().__init__(config=model.config)
        self.length = length
        self.check(model)

    def check(self, model: Any) -> None:
        """A model may also add layers to its cache while it runs."""
        plain = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
        for layer, path in zip(self.layers, [*decoder_layers(model), *[""] * len(self.layers)], strict=False):
            if type(layer).__name__ not in plain:
                raise Refusal(f"it keeps a state other than keys and values ({type(layer).__name__})", path)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, int]:
        return self.length + query_length, 0
