"""What `hotset cluster` decides without Ray: the replicas' shares, a request's conversation, and its refusals."""

import json
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset.cli import invoke
from hotset.host.errors import HotsetError
from hotset.host.topology import Core
from hotset.server.cluster.affinity import Opening
from hotset.server.cluster.shares import Spread, claim_place, plan_spread, share_cores


def node(address, cpus, gpus=0, alive=True):
    return {"NodeManagerAddress": address, "Alive": alive, "Resources": {"CPU": float(cpus), "GPU": float(gpus)}}


MIXED = [node("head", 0), node("a", 16, 2), node("b", 8, 1), node("c", 2), node("gone", 8, 4, alive=False)]


@pytest.mark.parametrize(
    ("devices", "replicas", "spread", "on_a"),
    [
        (["auto"], None, Spread(3, 1, 2), 2),
        (["auto"], 2, Spread(2, 1, 1), 1),
        (["cpu", "cuda:0,1"], None, Spread(1, 2, 1), 1),
        (["cuda:0,0"], None, Spread(3, 1, 2), 2),
        (["cpu"], None, Spread(3, 0, 1), 1),
        (["cpu"], 12, Spread(12, 0, 5), 5),
    ],
)
def test_replicas_are_spread_evenly_over_the_nodes_that_have_room(devices, replicas, spread, on_a):
    assert plan_spread(MIXED, devices, replicas) == spread
    assert spread.on_machine(MIXED, "a") == on_a


@pytest.mark.parametrize(
    ("nodes", "device", "replicas", "message"),
    [
        (MIXED, "auto", 4, "needs a core and 1 GPU of one node, so the cluster holds 3, not 4"),
        ([node("a", 2)], "cuda", None, "holds 0, not 1. Add nodes, or use --device cpu"),
        ([node("a", 2)], "auto", 3, "needs a core, so the cluster holds 2, not 3"),
        (MIXED, "cuda:1", None, "numbers them from 0"),
    ],
)
def test_replicas_that_would_wait_for_ever_are_refused(nodes, device, replicas, message):
    with pytest.raises(HotsetError, match=message):
        plan_spread(nodes, [device], replicas)


@pytest.mark.parametrize(("fast", "slow"), [(1, 0), (2, 0), (7, 0), (2, 2), (2, 8), (8, 16)])
@pytest.mark.parametrize("sharers", [1, 2, 3, 4])
def test_sharers_get_whole_cores_and_share_one_only_if_there_are_too_few(fast, slow, sharers):
    cores = [Core((index, index + 100), index < fast) for index in range(fast + slow)]
    shares = [share_cores(cores, place, sharers) for place in range(sharers)]
    assert set().union(*shares) == {cpu for core in cores for cpu in core.cpus}
    assert sum(map(len, shares)) == 2 * max(len(cores), sharers)
    assert all(share and all(cpu + 100 in share for cpu in share if cpu < 100) for share in shares)
    fast_counts = [sum(cpu < fast for cpu in share) for share in shares]
    assert max(fast_counts) - min(fast_counts) <= 1


def test_a_place_is_free_again_when_its_holder_has_gone(tmp_path):
    name = str(tmp_path)[-80:]
    (zero, first), (one, second) = claim_place(name), claim_place(name)
    first.close()
    again, third = claim_place(name)
    with second, third:
        assert (zero, one, again) == (0, 1, 0)


def conversation(**body):
    return Opening.parse(bytearray(json.dumps(body).encode())).conversation()


def said(role, *texts, **marks):
    return {"role": role, "content": [{"type": "text", "text": text, **marks} for text in texts]}


def test_a_conversation_keeps_its_name_as_it_grows_and_is_respelled():
    first = conversation(messages=[said("system", "At 9:00."), said("user", "a", "b", cache_control={})])
    grown = [said("system", "At 9:01."), {"role": "user", "content": "ab"}, said("assistant", "c"), said("user", "d")]
    assert conversation(messages=grown) == first
    assert conversation(input="ab") == first
    assert conversation(input=[said("user", "ab"), {"type": "item_reference", "id": "x"}, said("user", "d")]) == first
    assert conversation(messages=[said("system", "At 9:00."), said("user", "a", "c")]) != first
    assert conversation(input="ab", prompt_cache_key="k") == conversation(input="z", prompt_cache_key="k") != first
    assert conversation(prompt="x" * 2000) == conversation(prompt="x" * 3000) != conversation(prompt="y" * 2000)
    assert conversation(model="any") == ""


def test_one_question_about_many_images_is_many_conversations():
    def bodies(data):
        question = {"type": "text", "text": "Describe it."}
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
            {"type": "image", "source": {"type": "base64", "data": data}},
        ]
        yield from ({"messages": [{"role": "user", "content": [part, question]}]} for part in parts)
        yield {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": data}]}]}
        yield {"messages": [{"role": "user", "content": "Describe it.", "images": [data]}]}
        yield {"prompt": "Describe it.", "images": [data]}
        yield {"images": [data]}

    for one, other in zip(bodies("AAAA"), bodies("BBBB"), strict=True):
        assert conversation(**one) != conversation(**other)
        if turns := one.get("messages"):
            assert conversation(messages=[*turns, said("assistant", "c"), said("user", "d")]) == conversation(**one)


FIELDS = st.sampled_from(
    ["messages", "input", "prompt", "input_prefix", "prompt_cache_key", "images", "role", "content", "text", "source"]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["", "user", "system", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.dictionaries(FIELDS, VALUES, max_size=3))
def test_any_body_has_a_name_or_none_so_that_its_replica_can_refuse_it(body):
    assert len(conversation(**body)) in (0, 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray-address", "ray://head:10001"], "HOST:PORT"),
        (["--ray-address", "auto"], "HOST:PORT"),
        (["--replicas", "0"], "--replicas"),
        (["--host", "0.0.0.0"], "Add --api-key"),
        (["--trace-routing", "trace"], "records one process"),
        (["-m", "./absent.gguf", "--port", "0"], "absent.gguf"),
    ],
)
def test_a_mistake_is_refused_before_ray_starts(flags, message, capsys):
    assert invoke(["cluster", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_cluster_that_is_not_there_is_a_quick_refusal():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags = ["--port", "0", "--ray-address", f"127.0.0.1:{closed.getsockname()[1]}"]
        result = subprocess.run(
            [sys.executable, "-m", "hotset", "cluster", *flags], capture_output=True, text=True, check=False
        )
    assert (result.returncode, result.stderr[:47]) == (2, "hotset: Cannot join the Ray cluster at 127.0.0.")
