"""Real servers on one folder of cached prefixes, stopped and killed."""

import signal
from contextlib import closing

from hotset.engine.kv.disk.folder import cache_path
from support.scripted import PATIENCE, random_ids
from support.serving import COMPLETIONS, process
from support.tiny import write_tiny

# A server that is killed with its sixth page half written, and the folder's lock in its hand.
DYING = """
import functools, os, signal
from hotset.cli import main
from hotset.engine.kv.disk import folder

def pieces(whole):
    yield from whole[:2]
    yield whole[2][:9000]
    os.kill(os.getpid(), signal.SIGKILL)

class Fatal(list):
    passes = 0
    def __iter__(self):
        self.passes += 1  # the first only counts its bytes
        return super().__iter__() if self.passes == 1 else pieces(self)

pack, kinds = folder._pack, iter([list] * 5 + [Fatal])
folder._pack = lambda *arguments: next(kinds)(pack(*arguments))
folder.open = functools.partial(open, buffering=4096)  # the default of Python 3.14 holds a whole page
main()
"""


def ask(server):
    reply = server.post(COMPLETIONS, {"prompt": random_ids(330), "max_tokens": 8, "temperature": 0, "logprobs": 1})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def test_a_server_takes_over_from_one_that_was_killed_in_mid_write_and_hands_on(tmp_path):
    model = write_tiny(tmp_path / "tiny.gguf", context=512)
    flags = ("--pool-workers", "0", "--disk-cache", "auto")
    with process(model, *flags) as second, process(model, *flags, program=("-c", DYING)) as first:
        assert str(cache_path()) in first.log()
        with closing(first.send(COMPLETIONS, {"prompt": random_ids(330), "max_tokens": 1})):
            assert first.process.wait(PATIENCE) == -signal.SIGKILL
        assert (cache_path() / "partial").stat().st_size > 0
        resumed = ask(second)
        second.process.terminate()
        assert second.process.wait(PATIENCE) == 0
    assert not (cache_path() / "partial").exists()
    with process(model, *flags) as third:
        assert (resumed[0], ask(third)) == (160, (320, resumed[1]))
