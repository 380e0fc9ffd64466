"""Real repositories' listings and the names of pre-tokenizers mean to hotset what they mean to llama.cpp."""

import json
import random
import re
import subprocess

import gguf
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from hotset.text.tokens.tokenizer import Tokenizer
from hotset.weights.gguf import ModelFile
from hotset.weights.listing import choose_gguf, gguf_models, mtp_layers, quants_on_offer, tower_files
from hotset.weights.pretypes import PRE_TYPES
from support.listings import read_listings

pytestmark = pytest.mark.peer

COMPANION = re.compile(
    r"mmproj|(^|/)(mtp|eagle3|dflash|dspark|tokenizer|vocoder)-|-(draft|dspark|mtp)-|^(MTP|draft|dflash2)/"
)
FOUR_BITS = re.compile(r"[-./](I?Q4|MXFP4)", re.IGNORECASE)


@pytest.fixture(scope="module")
def listings(peer):
    listings = read_listings(peer / "src")
    assert len(listings) >= 172
    return listings


def test_every_listing_gives_a_whole_model_of_four_bits_if_it_has_one(listings):
    for listing in listings:
        shards = choose_gguf(listing.files, None)
        assert shards, listing.repo
        assert set(shards) <= set(listing.files), listing.repo
        assert not COMPANION.search(shards[0]), listing.repo
        if any(FOUR_BITS.search(file) and not COMPANION.search(file) for file in listing.files):
            assert FOUR_BITS.search(shards[0]), listing.repo
        elif any("Q8_0" in file.upper() and not COMPANION.search(file) for file in listing.files):
            assert not re.search(r"f(16|32)", shards[0], re.IGNORECASE), listing.repo
        assert choose_gguf(random.Random(0).sample(listing.files, len(listing.files)), None) == shards


def test_every_tag_gives_their_file_or_a_plainer_one_of_that_quant(listings):
    same = total = 0
    for listing in listings:
        for pick in (pick for pick in listing.picks if pick.tag):
            shards, where = choose_gguf(listing.files, pick.tag), f"{listing.repo}:{pick.tag}"
            if not pick.model or COMPANION.search(pick.model):  # they take some drafters for models
                assert not shards or not COMPANION.search(shards[0]), where
                continue
            assert shards, where
            assert pick.tag.lower() in shards[0].lower(), where
            assert not COMPANION.search(shards[0]), where
            if shards[0] == pick.model:
                assert len(shards) == pick.shards, where
            else:
                assert len(shards[0]) <= len(pick.model), where
            same += shards[0] == pick.model
            total += 1
    assert same > 0.9 * total > 300


def test_a_model_has_a_tower_to_try_wherever_they_fetch_one(listings):
    pairs = {(listing.repo, pick.model): listing for listing in listings for pick in listing.picks if pick.mmproj}
    missed = [pair for pair, listing in pairs.items() if not tower_files(listing.files, pair[1])]
    assert len(missed) < 0.05 * len(pairs) > 4, missed


def test_every_file_can_be_named_and_every_offered_quant_is_found(listings):
    for listing in listings:
        for file in listing.files:
            assert file in choose_gguf(listing.files, file)
        for quant in quants_on_offer(gguf_models(listing.files)):
            assert choose_gguf(listing.files, quant), f"{listing.repo}:{quant}"


def test_an_mtp_layer_is_found_wherever_they_find_one(listings):
    picks = [(listing, pick) for listing in listings for pick in listing.picks if pick.model and pick.mtp]
    assert len(picks) > 30
    for listing, pick in picks:
        model = choose_gguf(listing.files, pick.tag)[0]
        assert pick.mtp in mtp_layers(listing.files, model), f"{listing.repo}:{pick.tag}"


TEXT = (
    "Hello, World! It's 2048, I'LL wait 1234567 days; don't (they've) pay $12.50+3=15|x^2 ~ `q`.\n"
    "  def camelCase(HTTPServer):\n\treturn x//2  # done...\r\n\r\n\n  }\n/a/b?\n"
    "café Ångström ½ ٣٤ Привет мир Հայերեն ქართული 你好，世界。こんにちは 한국어 말 नमस्ते। 👩‍👩‍👧 “so” … end  "
)


@pytest.fixture(scope="module")
def vocabulary():
    """Tokens and merges that cross every kind of boundary, so that each cut shows in the ids."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    windows = [TEXT[start : start + size] for size in (2, 3, 5) for start in range(len(TEXT))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(windows, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    model = json.loads(trained.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


# For "refact" and "default", hotset follows the tokenizers that such files come from.
@pytest.mark.parametrize("name", sorted(PRE_TYPES.keys() - {"refact", "default"}))
def test_a_pre_tokenizer_cuts_as_theirs_does(peer, vocabulary, name, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(vocabulary[0])
    writer.add_token_merges(vocabulary[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    command = [peer / "cpu/bin/llama-tokenize", "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape"]
    # Kimi's own pattern keeps combining marks in a word. Their code for it ends the word there.
    text = TEXT.replace("नमस्ते", "नमन") if name == "kimi-k2" else TEXT
    theirs = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    ours = Tokenizer(ModelFile.open(path))
    assert list(map(ours.piece, ours.encode(text))) == list(map(ours.piece, theirs))
