import numpy as np
import pytest

from hotset.models import load_model
from hotset.text.tokenizer import Tokenizer
from hotset.weights.gguf import ModelFile
from support.logits import file_logits


def test_granite_has_its_published_shape(granite):
    model = load_model(ModelFile.open(granite))
    assert (model.name, model.context, model.vocabulary) == ("granite-3.1-1b-a400m-instruct", 131_072, 49_155)
    assert [(len(op.experts), op.ids.width, op.scale) for op in model.plan.expert_layers] == [
        (32, 8, pytest.approx(0.22))
    ] * 24


def test_smollm_knows_a_capital(smollm):
    tokenizer = Tokenizer(ModelFile.open(smollm))
    logits = file_logits(smollm, tokenizer.encode("The capital of Italy is Rome. The capital of France is"))
    assert tokenizer.decode([int(np.argmax(logits[-1]))]) == " Paris"
