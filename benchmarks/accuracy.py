#!/usr/bin/env python3
"""Compare hotset's own error with llama.cpp's, on Granite.

An engine's own error is the mean KL divergence of its next-token distributions from those of a float32 run of the
same file, so what quantising the weights lost is not counted. llama.cpp makes that baseline, from a float32 copy
(5 GB, deleted at once). Both engines are scored against it on the same 2,040 tokens of prose, code and data.
The exit status is 1 if hotset's error passes 1.25 times llama.cpp's plus 0.002.
"""

import hashlib
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from hotset import LLM
from hotset.backends.base import Backend
from hotset.plan.batch import Batch, greedy_params
from peer import HERE, add_granite_options, granite, make_parser, output_of, tool

FORMATS = ["bf16", "q8_0", "q4_0", "q4_k_m", "iq3_xxs"]
SOURCES = [HERE / "accuracy.txt", HERE.parent / "LICENSE", HERE.parent / "native/system/os.cpp", HERE / "walk_model.py"]
CHUNKS = 8
CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)  # the rows of a chunk that llama-perplexity saves
DEPTH = 16  # it saves a logit further than this below the best as if it were this far


@dataclass(frozen=True)
class Errors:
    hotset: float
    peer: float

    @property
    def bound(self) -> float:
        return 1.25 * self.peer + 0.002


class SavedRun:
    """A file of llama-perplexity's: a header, the tokens, and rows of two floats followed by 16-bit steps."""

    def __init__(self, path: Path) -> None:
        chunk, self.vocabulary, chunks = np.fromfile(path, np.int32, 3, offset=8).tolist()
        self.tokens = np.fromfile(path, np.int32, chunks * chunk, offset=20).reshape(chunks, chunk)
        steps = self.vocabulary + self.vocabulary % 2
        row = np.dtype([("step", np.float32), ("lowest", np.float32), ("steps", np.uint16, steps)])
        self._rows = np.memmap(path, row, "r", offset=20 + self.tokens.nbytes).reshape(chunks, -1)

    def logits(self, chunk: int) -> np.ndarray:
        rows = self._rows[chunk]
        return rows["step"][:, None] * rows["steps"][:, : self.vocabulary]


def log_probs(logits: np.ndarray) -> np.ndarray:
    shifted = np.maximum(logits - logits.max(axis=1, keepdims=True), -DEPTH).astype(np.float64)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def divergence(baseline: np.ndarray, logits: np.ndarray) -> float:
    p, q = log_probs(baseline), log_probs(logits)
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def run_peer(peer: Path, model: Path, *, in_float32: bool) -> SavedRun:
    """Returns llama.cpp's logits, which are kept beside the model until the text, file or build changes."""
    perplexity = tool(peer, "llama-perplexity")
    text = b"\n".join(source.read_bytes() for source in SOURCES)
    key = hashlib.sha256(text + f"{model.stat().st_mtime_ns} {perplexity.stat().st_mtime_ns}".encode()).hexdigest()
    saved = model.with_suffix(f".{'float32' if in_float32 else 'peer'}-{key[:12]}.logits")
    if not saved.exists():
        with tempfile.TemporaryDirectory(dir=model.parent) as name:
            folder = Path(name)
            (folder / "text").write_bytes(text)
            flags = ["-f", folder / "text", "--no-escape", "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS]
            if in_float32:
                output_of(tool(peer, "llama-quantize"), "--allow-requantize", model, folder / "f32.gguf", "F32")
                model = folder / "f32.gguf"
                flags += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
            output_of(perplexity, "-m", model, *flags, "--kl-divergence-base", folder / "logits")
            (folder / "logits").rename(saved)
    return SavedRun(saved)


def decoded_logits(llm: LLM, tokens: list[int], backend: Backend) -> np.ndarray:
    """Returns the scored rows, each from a decode step of its own."""
    pages = np.arange(backend.capacity.pages, dtype=np.int32)
    logits = []
    for start, stop in pairwise([0, *range(SCORED.start, SCORED.stop + 1)]):
        rows = np.arange(stop - start, dtype=np.int32)
        ids = np.array(tokens[start:stop], np.int32)
        backend.run(Batch(ids, start + rows, 0 * rows, pages, rows[-1:], greedy_params(1)))
        logits.append(backend.read(llm.model.plan.sample.logits, 1))
    return np.concatenate(logits[1:])


def measure(peer: Path, model: Path, *, decode: bool = False, **options: str | None) -> Errors:
    baseline = run_peer(peer, model, in_float32=True)
    theirs = run_peer(peer, model, in_float32=False)
    if baseline.tokens.shape != (CHUNKS, CHUNK) or not np.array_equal(baseline.tokens, theirs.tokens):
        sys.exit(f"llama.cpp did not read the same {CHUNKS} chunks of text in both runs of {model}")
    errors = []
    with LLM(model, **{"device": "cpu"} | options, ctx=2 * CHUNK, spec="off") as llm:
        for chunk, tokens in enumerate(baseline.tokens.tolist()):
            expected = baseline.logits(chunk)
            ours = llm.engine.visit(partial(decoded_logits, llm, tokens)) if decode else llm.logits(tokens)[SCORED]
            errors.append([divergence(expected, logits) for logits in (ours, theirs.logits(chunk))])
    return Errors(*np.mean(errors, axis=0).tolist())


def main() -> int:
    parser = make_parser(__doc__)
    add_granite_options(parser, FORMATS)
    parser.add_argument("--device", default="cpu", help="hotset's; llama.cpp runs on the CPU")
    parser.add_argument("--expert-cache", metavar="SIZE", help="for a GPU; by default it holds all experts")
    parser.add_argument(
        "--decode", action="store_true", help="score hotset token by token, which a GPU rounds otherwise"
    )
    args = parser.parse_args()
    print("| file | hotset | llama.cpp | bound | met |\n|---|---|---|---|---|")
    status = 0
    for name in args.formats:
        model = granite(args.peer, args.models, name)
        errors = measure(args.peer, model, decode=args.decode, device=args.device, expert_cache=args.expert_cache)
        met = errors.hotset <= errors.bound
        print(f"| {name} | {errors.hotset:.5f} | {errors.peer:.5f} | {errors.bound:.5f} | {met} |", flush=True)
        status |= not met
    return status


if __name__ == "__main__":
    sys.exit(main())
