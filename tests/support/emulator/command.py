"""`hotset`, on the emulated GPU: python -m support.emulator.command run --device cuda ..."""

import sys
from types import SimpleNamespace

from hotset.backends.cuda import gpus
from hotset.backends.gpu import probes
from hotset.cli import main
from support import emulator

if __name__ == "__main__":
    gpus.choose_gpu = lambda index=None: emulator.GPU
    sys.modules["hotset.backends.cuda.driver"] = SimpleNamespace(Driver=lambda gpu: emulator.EmulatedDevice())
    probes._REPEATS = 2
    probes.PcieLink.PIECE = 4 << 20
    main()
