"""llama.cpp, and Granite as its own tools make it. Both are made on first use and kept under .bench/."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
STORE = HERE.parent / ".bench"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=Path, default=STORE / "peer", help="where llama-peer has built, or is to build")
    return parser


def add_granite_options(parser: argparse.ArgumentParser, formats: list[str]) -> None:
    parser.add_argument("--models", type=Path, default=STORE / "models", help="the folder of granite-FORMAT.gguf")
    parser.add_argument("--formats", nargs="+", type=str.lower, default=formats, help=f"default: {' '.join(formats)}")


def output_of(*command: object) -> str:
    """Runs a command quietly. If it fails, stops with the end of what it said."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        sys.exit(f"{result.stderr[-2000:]}\n{' '.join(words)} ended with status {result.returncode}")
    return result.stdout


def tool(peer: Path, name: str, device: str = "cpu") -> Path:
    """Returns one of llama.cpp's programs, which are built on first use."""
    path = peer / device / "bin" / name
    if not path.exists():
        print(f"Building llama.cpp in {peer}; this takes some minutes.", file=sys.stderr)
        output_of(HERE / "llama-peer", device, peer)
    return path.resolve()


def granite(peer: Path, models: Path, format_name: str) -> Path:
    path = models / f"granite-{format_name}.gguf"
    if path.exists():
        return path
    quantize = tool(peer, "llama-quantize")
    partial = path.with_suffix(".partial")
    print(f"Making {path}", file=sys.stderr)
    models.mkdir(parents=True, exist_ok=True)
    if format_name == "bf16":
        from huggingface_hub import snapshot_download

        checkpoint = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        converter = peer / "src" / "convert_hf_to_gguf.py"
        output_of(sys.executable, converter, checkpoint, "--outtype", "bf16", "--outfile", partial)
    else:
        flags = ["--imatrix", importance(peer, models)] if format_name.startswith("iq") else []
        output_of(quantize, *flags, granite(peer, models, "bf16"), partial, format_name.upper())
    return partial.rename(path)


def importance(peer: Path, models: Path) -> Path:
    """Returns the importance matrix that i-quants need, from the project's docs. accuracy.py scores other text."""
    path = models / "granite-importance.gguf"
    if not path.exists():
        text = path.with_suffix(".txt")
        partial = path.with_suffix(".partial.gguf")
        text.write_bytes(b"\n".join(page.read_bytes() for page in sorted((HERE.parent / "docs").glob("*.md"))))
        source = granite(peer, models, "q8_0")
        output_of(tool(peer, "llama-imatrix"), "-m", source, "-f", text, "--chunks", 8, "--no-ppl", "-o", partial)
        partial.rename(path)
    return path
