"""Loads the proposer that the value of `speculate` names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...bundle import sizing
from ...bundle.file_names import HEAD_MLIR, HEAD_PARAMETERS, HEAD_VMFB, MLIR, TOKENIZER
from ...bundle.folder import check_files, read_manifest, unchanged
from ...bundle.manifest import Manifest
from ...errors import OptionError
from ...text.tokenization.loading import load_tokenizer
from .draft_head import DraftHead
from .draft_model import DraftModel
from .ngram import Ngram
from .proposer import Proposer

if TYPE_CHECKING:
    from ...device.session import Session


class LoadedProposer(NamedTuple):
    """A proposer whose weights are loaded."""

    #: Makes the proposer and its cache, given the number of pages in the target's cache.
    start: Callable[[int], Proposer]
    #: The bytes that its own cache takes for each of those pages.
    page_bytes: int = 0


def load_proposer(
    speculate: str | Path, folder: Path, manifest: Manifest, session: Session, seed: int | None, check: bool
) -> LoadedProposer:
    """`speculate` is a proposer's name, or a bundle. The other arguments are the target's."""
    if speculate == "ngram":
        return LoadedProposer(lambda pages: Ngram())
    if speculate == "mtp":
        if not (manifest.head and HEAD_VMFB in manifest.files):
            raise OptionError(
                f"{folder} has no mtp head. It gets one from a Hugging Face checkpoint that has its own, "
                "such as Qwen3.5's, DeepSeek's or GLM's. Use ngram, a draft model or an EAGLE-3 head."
            )
        return _load_draft_head(folder, manifest, manifest, session, seed)
    with unchanged(draft := Path(speculate)) as own:
        if not (own.compiled and manifest.compiled and own.compiled.driver == manifest.compiled.driver):
            raise OptionError(
                f"{draft} is not compiled for the device of {folder}. Run `tank compile {draft}`."
            )
        if check:
            unread = {MLIR, HEAD_MLIR, HEAD_PARAMETERS} if own.model else {MLIR, HEAD_MLIR}
            check_files(draft, own, own.files.keys() - unread)
        if own.model:
            return _load_draft_model(draft, own, folder, session, seed)
        if own.head:
            return _load_draft_head(draft, own, manifest, session, seed)
    raise OptionError(f"{draft} is neither a language model nor a head, so it cannot draft.")


def _load_draft_head(
    folder: Path, own: Manifest, target: Manifest, session: Session, seed: int | None
) -> LoadedProposer:
    from ...device.draft_head import DraftHeadSession

    head, windows = own.head, session.model.part_windows
    assert head
    if head.target != target.as_target or any(
        head.parameters[n] != target.parameters.get(n) for n in head.borrowed
    ):
        raise OptionError(
            f"{folder} was built for another model or other options. Its vocabulary, width, layers, page "
            f"size and dtype are {head.target}, and this one's {target.as_target}. "
            "Build it with `tank build --head-for`."
        )
    start = functools.partial(DraftHead, DraftHeadSession(session, folder, own, seed), part_windows=windows)
    return LoadedProposer(start, head.model.page_bytes * len(windows))


def _load_draft_model(
    draft: Path, own: Manifest, folder: Path, target: Session, seed: int | None
) -> LoadedProposer:
    from ...device.session import Session

    model, size = own.model, target.model.vocab_size
    assert model
    if TOKENIZER in own.files and TOKENIZER in read_manifest(folder).files:
        ours, theirs = (load_tokenizer(each).backend.get_vocab(False) for each in (draft, folder))
        if differing := {*ours.items()} ^ {*theirs.items()}:
            text, token = min(differing, key=lambda pair: pair[::-1])
            raise OptionError(
                f"{draft} has another vocabulary than {folder}: only one has {text!r} as token {token}. "
                "A draft must share the model's tokenizer."
            )
    elif model.vocab_size != size:
        raise OptionError(
            f"{draft} has a vocabulary of {model.vocab_size:,} tokens, and {folder} one of {size:,}."
        )
    device = target.program.device
    # It runs beside the stage that samples, if it is compiled for that device.
    own = own.on(device.driver)
    driver = device.driver if own.compiled and device.driver.target_among([own.compiled.target]) else None
    session = Session(draft, own, threads=device.threads, random_weights=seed, driver=driver)
    share = target.model.page_size / model.page_size

    def start(pages: int) -> Proposer:
        return DraftModel(session, 2 + int(pages * share), sizing.step_tokens(own), size)

    return LoadedProposer(start, int(model.page_bytes * share))
