"""Ways to cut or alter a checkpoint's folder. Each takes a `random.Random` and the folder, and says what it did.

None changes a stored value, which no reader could notice.
"""

import json
import struct

import torch

ODD_VALUES = [None, True, False, 0, -1, 1, 3, 200, 10**9, 10**30, 0.5, float("nan"), "", "x", "4", [], [0], [[1]], {}]
ODD_VALUES += [{"x": 1}, [1, 1], [32, 32], [10**12, 10**12], ["re:("]]
STORED_TYPES = ["F32", "I32", "U32", "F64", "I64", "U8", "I8", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F4", "X"]


def _file(random, folder, *patterns):
    return random.choice(sorted(path for pattern in patterns for path in folder.glob(pattern)))


def cut(random, folder):
    path = _file(random, folder, "*")
    whole = path.read_bytes().rstrip(b"\n")
    length = random.choice([0, 7, 9, len(whole) - 1, random.randrange(len(whole))])
    path.write_bytes(whole[:length])
    return f"cut {path.name} to {length} bytes"


def remove(random, folder):
    path = _file(random, folder, "config.json", "*model*")
    path.unlink()
    if as_folder := random.random() < 0.3:
        path.mkdir()
    return f"removed {path.name}{' for a folder' * as_folder}"


def replace(random, folder):
    """As a failed download leaves it, or a clone without git-lfs."""
    path = _file(random, folder, "*")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    others = [b"<html>Not Found</html>", pointer, bytes(4096), b"\xff" * 64, b"[]", b"null", b"7", b"[" * 10**5]
    path.write_bytes(contents := random.choice([*others, random.randbytes(300)]))
    return f"replaced {path.name} by {contents[:20]}"


def copy_a_shard_over_another(random, folder):
    source, target = (_file(random, folder, "*.safetensors", "*.bin") for _ in range(2))
    target.write_bytes(source.read_bytes())
    return f"copied {source.name} over {target.name}"


def flip_a_bit_of_a_header(random, folder):
    path = _file(random, folder, "*.safetensors", "*.index.json")
    data = bytearray(path.read_bytes())
    position = random.randrange(len(data) if path.suffix == ".json" else 8 + struct.unpack_from("<Q", data)[0])
    data[position] ^= 1 << random.randrange(8)
    path.write_bytes(data)
    return f"flipped a bit of {path.name}, to {bytes(data[max(position - 30, 0) : position + 10])}"


def _entries(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _entries(value)


def _alter(random, tree):
    holder, key = random.choice([*_entries(tree)])
    if random.random() < 0.15:
        del holder[key]
        return f"dropped {key}"
    holder[key] = random.choice(ODD_VALUES)
    return f"set {key} to {holder[key]!r}"


def _alter_json(random, path, part=None):
    tree = json.loads(path.read_bytes())
    done = _alter(random, tree.get(part, tree))
    path.write_text(json.dumps(tree))
    return f"{done} in {path.name}"


def alter_the_config(random, folder):
    return _alter_json(random, folder / "config.json")


def alter_the_quantization_config(random, folder):
    return _alter_json(random, folder / "config.json", "quantization_config")


def alter_another_json_file(random, folder):
    return _alter_json(random, _file(random, folder, "*.index.json", "generation_config.json"))


def alter_a_header(random, folder):
    path = _file(random, folder, "*.safetensors")
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    name = random.choice(sorted(header.keys() - {"__metadata__"}))
    entry, change = header[name], random.choice(["type", "shape", "name", "anything"])
    if change == "type":
        entry["dtype"] = random.choice(STORED_TYPES)
    elif change == "shape":
        shape = entry["shape"]
        entry["shape"] = random.choice([shape[::-1], [1, *shape], [*shape, 1], [torch.Size(shape).numel()]])
    elif change == "name":
        others = [name[:-1], f"{name}_scale", f"model.{name}", name.replace(".1.", ".01."), name.replace("0", "9" * 30)]
        del header[name]
        header[name := random.choice(others)] = entry
    else:
        _alter(random, entry)
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data[end:])
    return f"made {name} {entry} in {path.name}"


def alter_a_pickle(random, folder):
    path = _file(random, folder, "*.bin")
    state = torch.load(path)
    name = random.choice(sorted(state))
    changes = {
        "a list": [*state.values()],
        "nested": {"model": state, "step": 7},
        "numbered": dict(enumerate(state.values())),
        f"{name} is a number": state | {name: 1.0},
        f"{name} has no data": state | {name: state[name].to("meta")},
        f"{name} is sparse": state | {name: state[name].float().to_sparse()},
    }
    torch.save(changes[change := random.choice(sorted(changes))], path)
    return f"{change} in {path.name}"


OF_ANY_FILES = [cut, remove, replace, copy_a_shard_over_another, alter_another_json_file]
OF_ANY_FILES += [alter_the_config, alter_the_config, alter_the_quantization_config]
OF_SAFETENSORS = [*OF_ANY_FILES, flip_a_bit_of_a_header, alter_a_header, alter_a_header]
OF_PICKLES = [*OF_ANY_FILES, alter_a_pickle]
