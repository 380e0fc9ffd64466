"""Images in conversations: their places in the prompt, what stands for those that are left out, and the caches."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from hotset.engine.requests.vision import Vision
from hotset.host.errors import HotsetError
from hotset.plan.images import Image, WholeLayout
from hotset.text.chat import Chat
from hotset.text.images import decode, reader
from hotset.text.images.reader import ImageReader
from hotset.text.prompts.template import ChatTemplate
from hotset.text.tokens.tokenizer import Tokenizer
from support.pictures import anthropic_part, b64, noise, openai_part, responses_part, saved, url
from support.text import MODELS, TOOLS, Scripted, byte_metadata, model_file

START, PAD, END = TAGS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
SHOWN = START + 2 * PAD + END  # for 64 x 32 pixels
ONE, TWO = noise(1), noise(2)
DAMAGED = saved(ONE)[:200]
PARTS = """
{%- for message in messages %}<|im_start|>{{ message.role }}:
{%- if message.content is string %}{{ message.content }}
{%- elif message.role == 'tool' %}{{ message.content | tojson }}
{%- else %}{% for part in message.content %}{{ '(<|image_pad|>)' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|im_end|>
{%- endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"""


class Seeing(Scripted):
    def __init__(self, template=MODELS["json"][0], budget=8, vet_count=int):
        _, control, added = MODELS["json"]
        file = model_file(byte_metadata((*control, *TAGS), added, template) | {"general.architecture": "qwen35"})
        self.tokenizer = Tokenizer(file)
        self.vision = Vision(WholeLayout(32, 1), self.tokenizer, budget)
        self.template = ChatTemplate(file, self.tokenizer, image_tag=PAD)
        self.chat = Chat(self.template, vet_count=vet_count, images=ImageReader(self.vision, 8192))

    def images(self, messages):
        return self.prepare(messages).images


@pytest.fixture(scope="module")
def model():
    return Seeing()


@pytest.fixture
def decodes():
    with mock.patch.object(decode, "decode", wraps=decode.decode) as spy:
        yield spy


def user(*parts):
    return {"role": "user", "content": list(parts)}


def calls(*ids):
    function = {"name": "run", "arguments": '{"command": "shot"}'}
    return {"role": "assistant", "tool_calls": [{"id": one, "function": function} for one in ids]}


def result(call, *parts):
    return {"role": "tool", "tool_call_id": call, "content": list(parts)}


def values(*pictures):
    return [Image(np.asarray(picture)) for picture in pictures]


OK = {"role": "assistant", "content": "OK"}


@pytest.mark.parametrize(
    "part",
    [
        openai_part(ONE),
        responses_part(ONE),
        anthropic_part(ONE),
        {"type": "image_url", "image_url": b64(ONE)},
        {"type": "computer_screenshot", "image_url": url(ONE)},
        {"type": "image", "data": b64(ONE), "mimeType": "image/jpeg"},
        {"type": "image", "base64": b64(ONE), "mime_type": "image/png"},
        {"type": "image", "image": saved(ONE)},
        {"type": "image", "image": ONE},
        {"type": "file", "file": {"filename": "a.png", "file_data": url(ONE)}},
        {"type": "input_file", "file_data": b64(saved(ONE, "WEBP", lossless=True))},
        {"type": "resource", "resource": {"uri": "shot://1", "mimeType": "image/png", "blob": b64(ONE)}},
        {"type": "document", "source": {"type": "content", "content": [anthropic_part(ONE)]}},
    ],
    ids=lambda part: part["type"],
)
def test_every_form_of_part_gives_its_pixels(model, part):
    messages = [user("a", part, "b", "c"), calls("1"), result("1", part)]
    assert model.images(messages) == values(ONE, ONE)
    assert f"user\na{SHOWN}b\nc<|im_end|>" in model.prompt(messages)


def test_ollamas_images_come_before_the_text(model):
    message = {"role": "user", "content": "Which?", "images": [b64(ONE), b64(TWO)]}
    assert model.images([message]) == values(ONE, TWO)
    assert f"user\n{SHOWN}{SHOWN}Which?<|im_end|>" in model.prompt([message])


def test_a_template_writes_an_image_itself_in_the_roles_in_which_it_can():
    prompt = Seeing(PARTS).prompt([user("a", openai_part(ONE), "b"), calls("1"), result("1", openai_part(TWO))])
    assert f"user:a({2 * PAD})b<|im_end|>" in prompt
    assert f"tool:{SHOWN}<|im_end|>" in prompt


def test_a_model_with_no_template_of_its_own_gets_images():
    prompt = Seeing(None).prompt([user(openai_part(ONE), "b"), calls("1"), result("1", openai_part(TWO))], tools=TOOLS)
    assert f"user\n{SHOWN}b<|im_end|>" in prompt
    assert f"<tool_response>\n{SHOWN}\n</tool_response>" in prompt


def test_results_that_are_put_in_order_keep_their_own_images(model):
    messages = [user("Go"), calls("1", "2"), result("2", openai_part(TWO)), result("1", openai_part(ONE))]
    assert model.images(messages) == values(ONE, TWO)


def test_text_that_spells_an_image_stays_text(model):
    text = f"{SHOWN} \ufffc{'0' * 96}\ufffc"
    messages = [user(text, openai_part(ONE), text)]
    assert model.prepare(messages).prompt.count(model.vision.image_token) == 1
    assert f"user\n{text}{SHOWN}{text}<|im_end|>" in model.prompt(messages)


def test_a_large_image_is_scaled_to_the_budget_and_counted(model):
    messages = [user(openai_part(noise(size=(640, 320))))]
    chat = model.prepare(messages)
    assert chat.images[0].size == (128, 64)
    assert model.encode(messages) == list(model.vision.expand(chat.prompt, chat.images).tokens)
    assert START + 8 * PAD + END in model.prompt(messages)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}})], "its data was not sent"),
        ([user({"type": "input_image", "file_id": "file-1"})], "its data was not sent"),
        ([user({"type": "input_audio", "input_audio": {"data": "AAAA"}})], "you read only text and images"),
        ([{"role": "system", "content": [openai_part(ONE)]}, user("Hi")], "only the user's messages and tools'"),
        ([user(openai_part(DAMAGED)), OK, user("Hi")], "it is damaged"),
        ([user(openai_part(DAMAGED)), user("Never mind")], "it is damaged"),
        ([user("Go"), calls("1"), result("1", openai_part(b"BM"))], "it is a BMP"),
        ([user("Go"), calls("1"), result("1", "Read"), user(openai_part(DAMAGED))], "it is damaged"),
    ],
)
def test_a_placeholder_says_why(model, messages, cause):
    assert model.images(messages) == []
    assert f"omitted: you cannot see it, because {cause}" in model.prompt(messages)


def test_a_path_is_not_opened(model, tmp_path, caplog):
    (path := tmp_path / "a.png").write_bytes(saved(ONE))
    assert model.images([{"role": "user", "content": "Hi", "images": [str(path), path.as_uri()]}]) == []
    assert "nothing is fetched" in caplog.text


@pytest.mark.parametrize(
    ("source", "cause"), [(url(DAMAGED), "damaged"), ("data:image/png;base64,?", "not valid base64"), (7, "type int")]
)
def test_a_bad_image_in_the_newest_turn_is_refused(model, source, cause):
    message = user(openai_part(ONE), {"type": "image_url", "image_url": source})
    for _ in range(2):
        with pytest.raises(HotsetError, match=f"Image 2 of the last message cannot be read: it is (of )?{cause}"):
            model.prepare([user("Hi"), OK, message, {"role": "system", "content": "Be brief"}])


def test_limits_are_checked_before_any_image_is_decoded(decodes):
    def at_most_five(tokens):
        if tokens > 5:
            raise HotsetError(f"{tokens} tokens")

    model = Seeing(vet_count=at_most_five)
    with pytest.raises(HotsetError, match="6 tokens"):
        model.prepare([user(*map(openai_part, (ONE, TWO, noise(3))))])
    with pytest.raises(HotsetError, match="257 images, and the limit is 256"):
        model.prepare([user(*[openai_part(ONE)] * 257)])
    assert not decodes.called


def test_a_long_history_loses_its_oldest_images_together_and_decodes_each_once(decodes, monkeypatch):
    monkeypatch.setattr(reader, "MAX_IMAGES", 8)
    monkeypatch.setattr(reader, "DROPPED_TOGETHER", 4)
    model = Seeing()
    messages = [user("Go"), calls("bad"), result("bad", openai_part(DAMAGED))]
    kept = []
    for turn in range(13):
        messages += [calls(str(turn)), result(str(turn), openai_part(noise(turn)))]
        images = model.images(messages)
        assert images == values(*map(noise, range(turn + 1 - len(images), turn + 1)))
        kept.append(len(images))
    assert kept == [1, 2, 3, 4, 5, 6, 7, 5, 6, 7, 8, 5, 6]
    assert decodes.call_count == 14


def test_the_cache_of_decoded_images_is_bounded(decodes):
    cache = reader.ImageCache(lambda image: image, max_bytes=25_000)  # for two
    for seed in (1, 2, 1, 3, 1, 2):
        assert [cache.decoded(cache.open(b64(noise(seed))))] == values(noise(seed))
    assert decodes.call_count == 4


def test_a_remembered_reply_keeps_its_images_and_serves_no_others():
    model = Seeing()
    asked = [user(openai_part(ONE), openai_part(TWO), openai_part(ONE))]
    reply = [*model.tokenizer.encode("E"), *model.tokenizer.encode("v"), *model.tokenizer.encode("e")]
    ids, turns = model.answer(reply, asked)  # which the tokenizer would cut otherwise
    later = [*turns, user(openai_part(noise(3)))]

    def resumed(first):
        chat = model.prepare([user(*first), *later])
        return chat.prompt[: len(ids)] == ids, chat.images

    assert resumed(asked[0]["content"]) == (True, values(ONE, TWO, ONE, noise(3)))
    assert resumed([anthropic_part(saved(one, compress_level=0)) for one in (ONE, TWO, ONE)])[0]
    assert resumed(map(openai_part, (TWO, ONE, TWO))) == (False, values(TWO, ONE, TWO, noise(3)))


def test_a_reply_that_has_the_images_token_is_not_taken_for_an_image():
    model = Seeing()
    asked = [user(openai_part(ONE))]
    _, turns = model.answer(f"a{PAD}b", asked)
    assert model.prepare([*asked, *turns, user("More")]).prompt.count(model.vision.image_token) == 1


def test_a_reply_has_the_same_key_in_another_process():
    program = """
import numpy as np
from hotset.plan.images import Image
from hotset.text.conversation.messages import Message
from hotset.text.images.marks import mark
from hotset.text.replies.cache import chained
key = chained(b"", Message("user", mark(Image(np.zeros((1, 1, 3), np.uint8)))), {}).hex()
"""
    exec(program, here := {})
    assert subprocess.check_output([sys.executable, "-c", f"{program}print(key)"], text=True).strip() == here["key"]


@pytest.mark.peer
def test_qwens_own_template_gives_what_transformers_renders(peer):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (peer / "src/models/templates/Qwen3.5-4B.jinja").read_text()
    model = Seeing(source)

    def conversation(image):
        text = {"type": "text", "text": "Look "}
        call = {"id": "1", "function": {"name": "run", "arguments": {"command": "shot"}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [user(text, image, image, text), OK, user(image), reply, result("1", text, image)]

    for variables in ({}, {"add_vision_id": True}):
        [expected], _ = render_jinja_template(
            [conversation({"type": "image"})], TOOLS, chat_template=source, add_generation_prompt=True, **variables
        )
        prompt = model.prompt(conversation(openai_part(ONE)), tools=TOOLS, chat_template_kwargs=variables)
        assert prompt == expected.replace(PAD, 2 * PAD)
    asked = [user(openai_part(ONE)), OK, user(openai_part(TWO))]
    _, turns = model.answer("Hm\n</think>\n\nYes", asked, chat_template_kwargs=variables)
    assert f"Picture 3: {SHOWN}" in model.prompt([*asked, *turns, asked[0]], chat_template_kwargs=variables)
