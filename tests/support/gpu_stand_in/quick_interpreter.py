"""Importing this spares Triton's interpreter work that changes no result, which was most of its time."""

import dataclasses

from triton.runtime import interpreter

#: The modules whose functions have had Triton's language patched for them in this launch.
patched = set()


def launch(self, *arguments, call=interpreter.GridExecutor.__call__, **named):
    patched.clear()
    return call(self, *arguments, **named)


def patch_once(function, patch=interpreter._patch_lang):
    """The interpreter would patch the whole language again at each call of a helper function."""
    if function.__globals__["__name__"] not in patched:
        patched.add(function.__globals__["__name__"])
        return patch(function)
    return None


interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once
# It repeats all integer arithmetic in 64 bits for an assertion, which it then skips unless `debug` is set.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
