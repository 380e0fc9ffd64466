"""What Python believes about the built extension: its stub, and the enums that it binds."""

import ast
from pathlib import Path

import pytest
from nanobind.stubgen import StubGen

from hotset import _native
from hotset.plan import ops

STUB = Path(__file__).parents[2] / "src/hotset/_native.pyi"


def generated_stub():
    generator = StubGen(_native)
    generator.put(_native)
    return ast.parse(generator.get())


def statements(tree):
    """Return a stub's lines in one spelling, without the imports, which a formatter may reorder."""
    body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = " ".join(node.value.split())
    return "\n".join(map(ast.unparse, body)).splitlines()


def test_the_committed_stub_is_the_built_modules():
    assert statements(ast.parse(STUB.read_text())) == statements(generated_stub()), "run `make format`"


def test_every_argument_has_a_name():
    functions = [node for node in ast.walk(generated_stub()) if isinstance(node, ast.FunctionDef)]
    assert "linear" in [function.name for function in functions]
    assert [function.name for function in functions if function.args.posonlyargs] == []


@pytest.mark.parametrize(("native", "python"), [(_native.Activation, ops.Activation), (_native.Gating, ops.Gating)])
def test_an_enum_has_the_same_members(native, python):
    assert list(native.__members__) == list(python.__members__)
