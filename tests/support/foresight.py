"""A seeded model whose MTP layer predicts well, and only if it is given both the right token and the right hidden row.

A token is two digits, and its successor has each of them one higher. The embedding spells them out loudly, and the
random layers add noise. The MTP layer takes the first digit from the token, and the second from the hidden row.
"""

import numpy as np

from support.tiny import write_tiny

HIGH, LOW = 16, 15  # the digits' bases, so that a walk repeats only after 240 tokens
LOUDNESS = 60


def walk(start, count):
    high, low = divmod(start, LOW)
    return [(high + step) % HIGH * LOW + (low + step) % LOW for step in range(count)]


def write_foresighted(path, family, *, layers=4, then=None, **options):
    """`then` edits the finished tensors."""

    def construct(tensors):
        hidden = tensors["token_embd.weight"].shape[1]
        tokens, highs, lows = np.arange(HIGH * LOW), np.arange(HIGH), np.arange(LOW)
        digits = np.zeros((len(tokens), hidden), np.float32)
        digits[tokens, tokens // LOW] = digits[tokens, HIGH + tokens % LOW] = 1
        tensors["token_embd.weight"][tokens] = LOUDNESS * digits
        tensors["output.weight"][:] = 0
        tensors["output.weight"][[walk(token, 2)[1] for token in tokens]] = (
            digits * (2 if family == "qwen4exp" else 1) / 2
        )

        join = tensors[f"blk.{layers}.nextn.eh_proj.weight"]
        join[:] = 0
        join[highs, highs] = join[HIGH + (lows + 1) % LOW, hidden + HIGH + lows] = LOUDNESS / np.sqrt(hidden / 2)
        for name, values in tensors.items():
            if name.startswith("output_") or (".nextn." in name and "eh_proj" not in name):
                values[:] = values.ndim == 1  # plain norms, and mixers that halve every value
        if then:
            then(tensors)

    return write_tiny(path, family, mtp=True, layers=layers, edit=construct, **options)
