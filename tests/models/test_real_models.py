"""Published models, converted and run on the CPU."""

import pytest

from hotset.models import load_model
from hotset.text.tokens.tokenizer import Tokenizer
from hotset.weights.gguf import ModelFile
from support.logits import cpu_backend, file_logits


@pytest.mark.parametrize(
    ("fixture", "name"), [("granite", "granite-3.1-1b-a400m-instruct"), ("smollm", "SmolLM2-135M-Instruct")]
)
def test_a_converted_model_knows_a_capital(request, fixture, name):
    file = ModelFile.open(request.getfixturevalue(fixture))
    assert load_model(file).name == name
    tokenizer = Tokenizer(file)
    tokens = tokenizer.encode("The capital of Italy is Rome. The capital of France is")
    logits = file_logits(file.path, tokens, backend=cpu_backend)
    assert logits[-1].argmax() == tokenizer.encode(" Paris")[0]
