#!/usr/bin/env python3
"""Cut one layer and the first tokens out of a Granite GGUF: real weights and their outliers, in about 40 MB."""

import argparse

import gguf

VOCABULARY = 2048


def cut(source: str, target: str, layer: int) -> None:
    reader = gguf.GGUFReader(source)
    family = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, family)
    for key, field in reader.fields.items():
        if key.startswith(f"{family}."):
            value = {"block_count": 1, "vocab_size": VOCABULARY}.get(key.partition(".")[2], field.contents())
            writer.add_key_value(key, value, field.types[0])
    for tensor in reader.tensors:
        if tensor.name.startswith(f"blk.{layer}.") or not tensor.name.startswith("blk."):
            data = tensor.data[:VOCABULARY] if tensor.name == "token_embd.weight" else tensor.data
            writer.add_tensor(tensor.name.replace(f"blk.{layer}.", "blk.0."), data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--layer", type=int, default=0, help="only the first sees the inputs that it was trained on")
    args = parser.parse_args()
    cut(args.source, args.target, args.layer)
