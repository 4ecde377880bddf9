"""A model that says what a test has scripted, and chats to go with it."""

import dataclasses

import numpy as np

from support.stand_in import EOS, StandInSession, stand_in_config
from support.syntaxes import write_vocabulary
from tank_runtime.bundle.file_names import TOKENIZER
from tank_runtime.bundle.folder import file_sum
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.device.batch import Sampled
from tank_runtime.model import Model

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
THOUGHT = "Hm, é.\n</think>\n\n"
CALLS = "\n".join(
    f"<tool_call>\n<function=say>\n<parameter=a>\n{a}\n</parameter>\n</function>\n</tool_call>" for a in '1"'
)
ARGUMENTS = [{"a": "1"}, {"a": '"'}]
FUNCTION = {"name": "say", "description": "Says.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


VOCAB = 322


class Scripted(StandInSession):
    """Takes the script's tokens, but for those that a bias rules out. A mask must allow them."""

    def forward(self, batch, cache, streams=()):
        self.batches.append(batch)

    def sample(self, cache, sampling, constraints=None, scoring=None):
        batch, token = self.batches[-1], 0
        if batch.rows[-1, 1] + 1 >= batch.rows[-1, 4]:
            token = next(self.script, EOS)
            while constraints and token in constraints.tokens[0][constraints.edits[0, :, 1] == -100]:
                token = next(self.script, EOS)
            assert not constraints or constraints.mask[0, token // 32] >> token % 32 & 1
        count, kept = len(batch.outputs), len(scoring.kept) if scoring else 0
        logits = np.random.default_rng(token).random((kept, VOCAB), np.float32)
        return lambda nap: Sampled(np.full(count, token, np.int32), np.full(count, -1, np.float32), logits)


def scripted_model(folder, chat_template, context=1024, special=(), tower=None):
    write_vocabulary(folder, chat_template, special, plain=["<tool_call>", "</tool_call>"])
    config = dataclasses.replace(stand_in_config(16, context), vocab_size=VOCAB + len(special))
    session = Scripted(config)
    manifest = Manifest(
        "cpu",
        (),
        {},
        {},
        {},
        dataclasses.replace(config, tower=tower),
        files={TOKENIZER: file_sum(folder / TOKENIZER)},
    )
    model = Model(folder, manifest, session, context // 5)
    model._config = manifest.model  # The model takes pictures, though its session has no tower to run.
    return model, session
