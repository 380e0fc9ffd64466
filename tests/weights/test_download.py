"""A download goes on from where it was, is checked against the hub's hash, and leaves no orphan."""

import os
import shutil
import signal
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import pytest
from filelock import FileLock
from huggingface_hub import constants

from hotset.host.errors import HotsetError, HubError
from hotset.models import locate_model
from hotset.weights.cache import cache_folder
from hotset.weights.convert import convert
from hotset.weights.hub import client, preview
from support.checkpoints import write_plain_checkpoint
from support.mock_hub import REVISION, MockHub, MockProxy, etag_of, serving
from support.tiny import write_tiny

NAME = "m-Q8_0.gguf"
STOP = 400_000  # bytes; past what a check of the header reads
INSPECT = [sys.executable, "-c", "from hotset.cli import main; main()", "inspect", "--device", "cpu", "-m"]


@pytest.fixture
def model(hub):
    path = write_tiny(hub.repo("org/m") / NAME, layers=2, hidden=64, head=16, width=128, experts=4)
    assert path.stat().st_size > 2 * STOP > STOP > preview.FIRST_BYTES
    return path


def fetch(name="org/m"):
    return locate_model(name, progress=False)


def blobs():
    return {path.name: path.stat().st_size for path in Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*")}


def parts():
    return list(Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*.incomplete"))


def wait_until(happened, process):
    while not happened():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def start_and_stall(hub):
    hub.stall = (NAME, STOP)
    process = subprocess.Popen([*INSPECT, "org/m"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: STOP in blobs().values(), process)
    return process


def leave_half(hub, name="org/m", file=NAME):
    hub.cut = file
    with pytest.raises(HubError, match="goes on from where it was"):
        fetch(name)
    hub.cut = None
    hub.starts.clear()
    return max(parts(), key=os.path.getmtime)


def assert_whole(path, model):
    assert path.read_bytes() == model.read_bytes()
    assert blobs() == {etag_of(model): model.stat().st_size}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_download_goes_on_after_a_signal(hub, model, number, capsys):
    process = start_and_stall(hub)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert list(blobs().values()) == [STOP]
    hub.starts.clear()
    assert_whole(locate_model("org/m", progress=True), model)
    assert hub.starts == [(NAME, 0), (NAME, STOP)]  # the header, and then the rest
    assert hub.downloads == [NAME]
    assert "of which 390.6 KiB is already here" in capsys.readouterr().err
    assert {path.suffix for path in cache_folder().iterdir()} <= {".json", ".lock"}


def test_two_processes_download_once(hub, model):
    first = start_and_stall(hub)
    second = subprocess.Popen([*INSPECT, "org/m:Q8_0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert any("Waiting for another process" in line for line in second.stderr)
    hub.go_on.set()
    for process in (first, second):
        assert "qwen3moe" in process.communicate()[0]
        assert process.returncode == 0
    assert hub.sent[NAME] == model.stat().st_size + 2 * preview.FIRST_BYTES
    assert_whole(fetch(), model)


def test_a_full_disk_keeps_what_arrived(hub, model):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({STOP}, {STOP})); {INSPECT[2]}"
    done = subprocess.run([*INSPECT[:2], limit, *INSPECT[3:], "org/m"], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "Make room and try again" in done.stderr
    assert_whole(fetch(), model)
    assert hub.starts[-1] == (NAME, STOP)


def test_room_is_needed_only_for_the_rest(hub, model, monkeypatch):
    leave_half(hub)
    usage = shutil.disk_usage(model)._replace(free=model.stat().st_size * 2 // 3)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    assert_whole(fetch(), model)


def test_the_hubs_own_client_finds_what_was_downloaded(hub, model):
    path = fetch()
    assert path == Path(constants.HF_HUB_CACHE, "models--org--m/snapshots", REVISION, NAME)
    assert path.readlink() == Path("../../blobs", etag_of(model))
    assert huggingface_hub.hf_hub_download("org/m", NAME, local_files_only=True) == str(path)
    scanned = huggingface_hub.scan_cache_dir()
    assert (scanned.warnings, scanned.size_on_disk) == ([], model.stat().st_size)


def test_a_file_that_a_new_revision_left_alone_is_not_fetched_again(hub, model):
    write_plain_checkpoint(hub.repo("org/plain"))
    fetch("org/plain")
    hub.revision = "5678" * 10
    hub.downloads.clear()
    assert fetch("org/plain:BF16").is_file()
    assert hub.downloads == []


def test_a_dropped_connection_is_taken_up_where_it_ended(hub, model, pauses):
    hub.drops = (drops := list(range(STOP, 2 * STOP, 50_000))).copy()
    assert_whole(fetch(), model)
    assert [start for _, start in hub.starts] == [0, 0, *drops]
    assert pauses == [1] * len(drops)
    assert len(drops) > len(client.RETRY_DELAYS)


def test_a_server_that_ignores_ranges(hub, model):
    leave_half(hub)
    hub.ignores_range = True
    hub.drops = [2 * STOP]
    assert_whole(fetch(), model)
    assert hub.drops == []


def test_a_large_file_is_asked_for_in_ranges(hub, model, monkeypatch, pauses):
    monkeypatch.setattr(client, "MAX_REQUEST_BYTES", STOP)
    assert_whole(fetch(), model)
    assert [start for _, start in hub.starts] == [0, *range(0, model.stat().st_size, STOP)]
    assert (hub.downloads, pauses) == ([], [])


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data * 3], ids=["zeros", "too long"])
def test_a_damaged_part_is_fetched_again(hub, model, damage, caplog):
    part = leave_half(hub)
    part.write_bytes(damage(part.read_bytes()))
    assert_whole(fetch(), model)
    assert "was damaged" in caplog.text


@pytest.mark.parametrize(("name", "file"), [("org/m", NAME), ("org/plain", "config.json")])
def test_a_file_with_the_wrong_hash_is_not_kept(hub, model, name, file):
    write_plain_checkpoint(hub.repo("org/plain"))
    hub.garbled = file
    with pytest.raises(HubError, match=f"{file} arrived with another hash"):
        fetch(name)
    assert blobs() == {}
    assert hub.downloads == [file]


def test_a_mirror_without_hashes_is_used_with_a_warning(hub, model, caplog):
    hub.etag = "5f-1a2b"
    assert fetch().read_bytes() == model.read_bytes()
    assert "only its size was checked" in caplog.text


@pytest.mark.parametrize("new_name", [NAME, "renamed-Q8_0.gguf"])
def test_the_part_of_a_file_that_has_changed_is_deleted(hub, model, new_name):
    leave_half(hub)
    model.unlink()
    changed = write_tiny(model.with_name(new_name), seed=1, layers=1, hidden=64, head=16, width=32, experts=4)
    hub.revision = "5678" * 10
    assert_whole(fetch(), changed)


def test_the_part_of_a_file_that_was_only_renamed_is_used(hub, model):
    held = leave_half(hub).stat().st_size
    renamed = model.rename(model.with_name("renamed-Q8_0.gguf"))
    hub.revision = "5678" * 10
    assert_whole(fetch(), renamed)
    assert hub.starts[-1] == (renamed.name, held)


def test_the_part_of_another_quant_is_kept(hub, model):
    write_tiny(model.with_name("m-Q4_0.gguf"), formats="Q4_0", layers=1, hidden=64, head=16, width=32, experts=4)
    part = leave_half(hub, "org/m:Q8_0")
    fetch("org/m:Q4_0")
    assert parts() == [part]


def test_what_the_hubs_own_client_left_is_used_or_deleted(hub, model):
    folder = Path(constants.HF_HUB_CACHE, "models--org--m/blobs")
    folder.mkdir(parents=True)
    for tag, size in (("0a1b2c3d", 1000), ("4e5f6a7b", STOP), ("8c9d0e1f", 2000)):
        (folder / f"{etag_of(model)}.{tag}.incomplete").write_bytes(model.read_bytes()[:size])
    dead, live = (folder / f"{letter * 64}.0a1b2c3d.incomplete" for letter in "ab")
    dead.write_text("orphan")
    live.write_text("being written")
    with FileLock(Path(constants.HF_HUB_CACHE, ".locks/models--org--m", "b" * 64 + ".lock")):
        assert fetch().read_bytes() == model.read_bytes()
    assert hub.starts[-1] == (NAME, STOP)
    assert parts() == [live]


def test_a_disk_without_links(hub, model, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert fetch().read_bytes() == model.read_bytes()
    assert blobs() == {}


@pytest.mark.parametrize("kind", ["list", "HEAD", "GET"])
def test_too_many_requests_are_waited_out(hub, model, pauses, kind):
    hub.busy[kind] = [
        (429, {"Retry-After": "7"}),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}),
        (429, {"Retry-After": formatdate(time.time() + 300, usegmt=True)}),
        (503, {"Retry-After": "soon"}),
    ]
    assert_whole(fetch(), model)
    assert pauses == [7, 55, pytest.approx(300, abs=100), 8]


@pytest.mark.parametrize(("after", "waits"), [("86400", []), ("3", [3, 3, 4, 8, 16])])
def test_waiting_is_bounded(hub, model, pauses, after, waits):
    hub.busy["GET"] = [(429, {"Retry-After": after})] * 100
    with pytest.raises(HubError, match=f"too many requests .* in {after} s"):
        fetch()
    assert pauses == waits


def test_the_token_is_not_sent_to_where_the_hub_redirects(hub, model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with serving(MockHub(hub.root)) as storage:
        hub.storage = storage.url
        storage.drops = [STOP]
        assert_whole(fetch(), model)
    assert (hub.tokens, storage.tokens) == ({"Bearer hf_made_up"}, {None})
    assert storage.starts[-1] == (NAME, STOP)


@pytest.mark.parametrize(
    ("variable", "scheme"), [("ALL_PROXY", "socks5"), ("all_proxy", "socks5h"), ("ALL_PROXY", "socks")]
)
def test_a_socks_proxy(hub, model, new_session, monkeypatch, variable, scheme):
    with serving(MockProxy(hub)) as proxy:
        monkeypatch.setenv(variable, address := f"{scheme}://127.0.0.1:{proxy.port}/")
        assert_whole(fetch(), model)
    assert proxy.asked == {hub.server_port}
    assert os.environ[variable] == address


def test_a_proxy_of_another_kind_is_named_without_its_password(hub, model, new_session, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks4://me:secret@127.0.0.1:{hub.server_port}")
    with pytest.raises(HotsetError, match=r"must start with .*socks5://.*Check ALL_PROXY") as raised:
        fetch()
    assert "secret" not in str(raised.value)


# Stops in the middle of writing the weights. Without O_TMPFILE it is as on NFS, where the file needs a name.
CONVERT = """
import os, sys, time
from hotset.cli import main
from hotset.weights.convert import writer
if sys.argv.pop(1) == "named":
    del os.O_TMPFILE
def stalled(targets, encoded=writer._encoded):
    yield from list(encoded(targets))[:-1]
    print("writing", flush=True)
    time.sleep(120)
writer._encoded = stalled
main()
"""


@pytest.mark.parametrize(
    ("number", "disk", "command"),
    [
        (signal.SIGINT, "named", "convert"),
        (signal.SIGTERM, "named", "inspect"),
        (signal.SIGKILL, "named", "convert"),
        (signal.SIGKILL, "unnamed", "inspect"),
    ],
)
def test_a_conversion_leaves_no_orphan(hub, tmp_path, number, disk, command):
    write_plain_checkpoint(source := tmp_path / "source")
    out = tmp_path / "out" / "m[1].gguf"
    arguments = [source, out] if command == "convert" else ["-m", source]
    folder = out.parent if command == "convert" else cache_folder()
    with subprocess.Popen([sys.executable, "-c", CONVERT, disk, command, *arguments], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"writing\n"
        if command == "convert":  # another writer must leave this one's file alone
            convert(source, out).unlink()
            assert len(list(folder.iterdir())) == 1
        child.send_signal(number)
    assert not list(folder.glob("*.gguf"))
    made = convert(source, out) if command == "convert" else fetch(source)
    assert [path for path in folder.iterdir() if path.suffix not in (".json", ".lock")] == [made]
