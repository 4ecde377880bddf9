"""Each family that reads pictures, run eagerly from each kind of source, against transformers."""

import functools

import numpy as np
import pytest
import torch

from sharktank_like.layers.base import Pictures
from sharktank_like.model.eager import fresh_step
from sharktank_like.model.tower import TowerModel
from sharktank_like.model.transformer import Transformer
from sharktank_like.ops.batching import EXTENT
from sharktank_like.sources.opening import open_source
from support.family_toys import seeded_tokens
from support.picture_toys import (
    PICTURE_TOYS,
    SQUARE,
    picture_logits,
    prompt_with,
    seeded_pixels,
    write_picture_toy,
)
from tank_export.building.towers import describe_tower
from tank_runtime.device.tower import patches_of
from tank_runtime.engine.state.pictures import PromptPictures


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    @functools.cache
    def toy(name):
        folder = tmp_path_factory.mktemp("toy")
        return folder, write_picture_toy(folder, name)

    return toy


def eager_features(tower, described, pixels):
    model, config = TowerModel(tower, "f32"), tower.config
    x, rope = model.embed(*map(torch.from_numpy, patches_of(described, pixels)))
    rows = torch.tensor([(0, i, 0, -1, len(x)) for i in range(len(x))], dtype=torch.int32)
    pool, streams = torch.zeros(2, *model.layout.page_elements(model.PAGE_SIZE)), [x]
    for layer in range(config.layers):
        streams.append(model.block(streams[-1], rope, rows, torch.ones(1, dtype=torch.int32), pool, layer))
    sources = model.norm(streams[-1]), *(streams[tap + 1] for tap in config.taps)
    return torch.cat(model.project(*(each.view(-1, config.merged_size) for each in sources)), 1)


@torch.no_grad()
def eager_logits(checkpoint, prompt, pictures):
    described, model = describe_tower(checkpoint), Transformer(checkpoint)
    tokens = np.array([described.token_id if token == SQUARE else token for token in prompt])
    placed, places = (
        PromptPictures(described, tokens, pictures),
        torch.zeros(len(tokens), 4, dtype=torch.int32),
    )
    positions = np.concatenate([span.positions for span in placed.spans])
    tokens[positions], places[positions, 0] = described.filler_id, 1 + torch.arange(len(positions)).int()
    places[: len(placed.offsets), 1:] = torch.from_numpy(placed.offsets)
    step = fresh_step(model, tokens.tolist())
    if described.two_way:
        step.rows[:, EXTENT] = 1 + torch.arange(len(tokens))
        for span in placed.spans:
            step.rows[span.start : span.end, EXTENT] = span.end
    features = torch.cat([eager_features(checkpoint.tower, described, each.pixels) for each in pictures])
    step.pictures = Pictures(checkpoint.tower.config.use, features, places)
    return model.forward(step)


def assert_equals_transformers(checkpoint, model, name, tolerance=1e-4):
    text, (first, second, third) = seeded_tokens(20), (seeded_pixels(name, seed) for seed in range(3))
    prompt, pictures = prompt_with(name, text[:5], first, text[5:7], second, text[7:9], third, text[9:])
    wanted = picture_logits(model, prompt, pictures)
    torch.testing.assert_close(eager_logits(checkpoint, prompt, pictures), wanted, atol=tolerance, rtol=0)
    # The toy must be one in which a fault in the tower would show in the text after it.
    others = prompt_with(name, text[:5], first[::-1].copy(), text[5:7], second, text[7:9], third, text[9:])
    assert (picture_logits(model, *others) - wanted)[len(prompt) - 11 :].abs().max() > 1e-3


@pytest.mark.parametrize("name", PICTURE_TOYS)
def test_a_checkpoint_equals_transformers(toys, caplog, name):
    folder, model = toys(name)
    assert_equals_transformers(open_source(folder), model, name)
    assert "language model only" not in caplog.text
