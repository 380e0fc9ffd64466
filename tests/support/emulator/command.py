"""`hotset`, on the emulated GPU: python -m support.emulator.command run --device cuda ..."""

import sys
from types import SimpleNamespace

from hotset.backends.cuda import cards, probes
from hotset.cli import main
from support import emulator

if __name__ == "__main__":
    cards.choose_card = lambda index=None: emulator.CARD
    sys.modules["hotset.backends.cuda.driver"] = SimpleNamespace(Driver=lambda card: emulator.EmulatedDevice())
    probes._REPEATS = 2
    probes.Link.PIECE = 4 << 20
    main()
