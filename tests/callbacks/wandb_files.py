"""Reads what offline runs of W&B wrote."""

import json
import struct


def records(folder):
    """Every record that offline runs wrote: the files are LevelDB logs of protobuf messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime):
        data, at, message = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (room := -at % 32768) and room < 7:
                at += room
            _, length, kind = struct.unpack_from("<IHB", data, at)
            message += data[at + 7 : at + 7 + length]
            at += 7 + length
            if kind in (1, 4):
                yield Record.FromString(message)
                message = b""


def written(folder, kind):
    return [getattr(record, kind) for record in records(folder) if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder):
    return [as_dict(row.item) for row in written(folder, "history")]
