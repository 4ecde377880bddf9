"""What programs were written against keeps working: samples/interface.txt may only grow.

After adding to the interface, this prints the lines to add:

    PYTHONPATH=tests python tests/project/test_released_interface.py BUNDLE
"""

import argparse
import inspect
import re
import sys
from pathlib import Path

import iree.runtime

import sharktank_like
import tank_export
import tank_runtime
from support import ROOT
from tank_export.building.options import OPTIONS
from tank_runtime import cli, errors
from tank_runtime.completions.options import ChatOptions
from tank_runtime.server.http import app
from tank_runtime.server.http.access import Access
from tank_runtime.server.requests import bodies as protocol
from tank_runtime.server.routes import chat, embeddings, scores, tokens
from tank_runtime.server.routes.messages import request as messages
from tank_runtime.server.routes.responses import request as responses

RELEASED = ROOT / "tests/samples/interface.txt"
#: These serve tank's own modules.
INTERNAL = {
    "Encoder.outputs",
    "Model.engine",
    "Tokenizer.channels",
    "Tokenizer.encode_long",
    "Tokenizer.piece",
    "Tokenizer.special",
    "Tokenizer.template",
}


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            where = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
            yield f"python {name} {each.name} ({where})" + f" = {each.default!r}" * (
                each.default is not each.empty
            )


def python_names():
    yield from (f"python sharktank_like.{name}" for name in sharktank_like.__all__)
    for package in (tank_runtime, tank_export):
        for name in package.__all__:
            yield f"python {package.__name__}.{name}"
            if inspect.isfunction(value := getattr(package, name)):
                yield from parameters(f"{package.__name__}.{name}", value)
                continue
            for member in [*vars(value), *getattr(value, "__annotations__", ())]:
                if not member.startswith("_") and f"{name}.{member}" not in INTERNAL:
                    yield f"python {name}.{member}"
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield from parameters(f"{name}.{member}", method)
    yield from (f"python option {name}" for name in ChatOptions.__annotations__)
    yield from (f"python errors.{name}" for name in vars(errors) if name.endswith("Error"))
    yield from (
        f"build option {name} {option.metavar}".rstrip()
        for name, option in OPTIONS.items()
        if "{" not in option.metavar
    )
    for name, option in OPTIONS.items():
        yield from (
            f"build option {name} {choice}"
            for choice in option.metavar[1:-1].split(",")
            if "{" in option.metavar
        )


def flags():
    (commands,) = (
        each for each in cli.make_parser()._actions if isinstance(each, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield from (
                f"tank {command} {flag}"
                for flag in action.option_strings or [action.metavar]
                if action.dest != "help"
            )


def routes():
    yield from (
        f"route {min(route.methods)} {route.path}" for route in app.create_app(None, Access(), 1).routes
    )
    bodies = [protocol.CompletionBody, chat.ChatBody, responses.ResponsesBody, messages.MessagesBody]
    bodies += [embeddings.EmbeddingsBody, tokens.TokenizeBody, tokens.TokenizeChatBody, tokens.DetokenizeBody]
    bodies += [scores.RerankBody, scores.ScoreBody]
    for body in bodies:
        yield from (f"request {body.__name__} {field}" for field in body.__struct_fields__)


def vmfb_functions(bundle):
    """Today's runtime calls these in the VMFBs of earlier releases."""
    module = iree.runtime.VmModule.copy_buffer(
        iree.runtime.VmInstance(), (bundle / "model.vmfb").read_bytes()
    )
    for name in module.function_names:
        if not name.startswith(("__", "tank.op")) and "_bs3" not in name:
            # The sections describe the toy, and `Sections` is their interface.
            yield re.sub("(?<='sections': )'.*'", "...", f"vmfb {module.lookup_function(name)!r}")


def interface(bundle):
    return list(dict.fromkeys([*python_names(), *flags(), *routes(), *vmfb_functions(bundle)]))


def test_nothing_is_removed_or_changed_and_all_is_recorded(toy_bundle):
    released, present = set(RELEASED.read_text().splitlines()), set(interface(toy_bundle()))
    assert not released - present, "This breaks users' programs."
    assert not present - released, f"Add these to {RELEASED.name}."


if __name__ == "__main__":
    known = RELEASED.read_text().splitlines()
    print(*(line for line in interface(Path(sys.argv[1])) if line not in known), sep="\n")
