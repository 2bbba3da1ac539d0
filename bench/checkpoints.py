"""Save and load times beside torch's own writer and reader: `python -m bench.checkpoints [PLACE]`.

PLACE is a folder or an fsspec URL, under which it makes a folder and deletes it again. By default
it uses a temporary folder, and then an S3 server on loopback if moto is installed.
"""

import argparse
import itertools
import secrets
import tempfile
import warnings
from importlib.util import find_spec

import fsspec
import torch
import torch.distributed.checkpoint as dcp

from bench.measure import Row, print_table, race
from corehooks import Run
from corehooks._checkpoint.lock import claimed
from corehooks._checkpoint.reader import open_checkpoint
from corehooks._checkpoint.writer import Save, StagedState
from corehooks._files import location

OURS, TORCHS = "corehooks", "torch.distributed.checkpoint"


def compare(title: str, place: str, tensors: int, megabytes: int, rounds: int) -> list[Row]:
    """Our save includes its checksums and its commit, and our load checks them."""
    elements = megabytes * 10**6 // 4 // tensors
    state = {f"layer{number}": torch.randn(elements) for number in range(tensors)}
    run, steps, root = Run(), itertools.count(1), f"{place}/bench-{secrets.token_hex(4)}"
    system, path = fsspec.url_to_fs(root)

    def our_save() -> Save:
        save = Save(run, claim, next(steps))
        save.write(StagedState({"model": state}, {}, copy=False), keep_last=None)
        if save.error is not None:
            raise save.error
        return save

    def torchs_save() -> str:
        dcp.save(state, checkpoint_id=(folder := f"{root}/torch-{next(steps)}"), no_dist=True)
        return folder

    def our_load() -> dict[str, torch.Tensor]:
        stored = open_checkpoint(ours).state_of(0)
        return stored.read(stored.skeleton, {})["model"]

    def torchs_load() -> dict[str, torch.Tensor]:
        loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        dcp.load(loaded, checkpoint_id=torchs, no_dist=True)
        return loaded

    try:
        with claimed(location("PLACE", f"{root}/ours"), run) as claim:
            ours, torchs = our_save().folder, torchs_save()
            for loaded in (our_load(), torchs_load()):
                torch.testing.assert_close(loaded, state, rtol=0, atol=0)
            times = {
                "load": race({OURS: our_load, TORCHS: torchs_load}, rounds),
                "save": race({OURS: our_save, TORCHS: torchs_save}, rounds),
            }
    finally:
        system.rm(path, recursive=True)
    title = f"{title}: {tensors} tensors, {megabytes} MB"
    rows = [
        {"case": f"{title}, {action}", "contender": name, **time}
        | {"relative": time["seconds"] / each[OURS]["seconds"]}
        for action, each in times.items()
        for name, time in each.items()
    ]
    formats = "{contender}|{seconds:.3f}|{spread:.0%}|{relative:.2f}x"
    lines = [[row["case"][-4:], *formats.format(**row).split("|")] for row in rows]
    print_table(title, ["Action", "Contender", "s", "Spread", "Time / ours"], lines)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("place", nargs="?")
    parser.add_argument("--tensors", type=int, default=100)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    size = given.tensors, given.megabytes, given.rounds
    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to")
    if given.place:
        compare(str(location("PLACE", given.place)), given.place, *size)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare("A local folder", folder, *size)
    if find_spec("moto") and find_spec("s3fs"):
        from tests import s3

        with s3.serving() as server:
            server.make_bucket("bench")
            compare("moto's S3 server on loopback", "s3://bench", *size)


if __name__ == "__main__":
    main()
