"""Keeps a trial's run folder on the sweep's own node, so a cluster needs no shared file system."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from procgen_kit.runs.manifest import MANIFEST, by_step
from procgen_kit.system.files import write_atomic


@contextmanager
def mirrored(run: Path, home: str) -> Iterator[tuple[Path, Callable[[], None]]]:
    """A folder to work in, and a function that sends its changes to `run` on the node `home`."""
    if ray.get_runtime_context().get_node_id() == home:
        yield run, lambda: None
        return
    strategy = NodeAffinitySchedulingStrategy(home, soft=False)
    actor: Any = ray.remote(_Home).options(num_cpus=0, scheduling_strategy=strategy)
    remote = actor.remote(run)
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch) / run.name
        for name in ray.get(remote.names.remote()):
            _Home(local).write(name, ray.get(remote.read.remote(name)))
        sent = _stamps(local)

        def push() -> None:
            kept = {path.name for path in by_step(local / "checkpoints")}
            # A checkpoint counts once its manifest is there, so manifests go last.
            for name, stamp in sorted(_stamps(local).items(), key=lambda item: item[0].endswith(MANIFEST)):
                if sent.get(name) != stamp:
                    ray.get(remote.write.remote(name, (local / name).read_bytes()))
                    sent[name] = stamp
            ray.get(remote.prune.remote(kept))

        yield local, push
        push()


class _Home:
    def __init__(self, run: Path) -> None:
        self.run = run

    def names(self) -> list[str]:
        return list(_stamps(self.run))

    def read(self, name: str) -> bytes:
        return (self.run / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        (self.run / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(self.run / name, content)

    def prune(self, kept: set[str]) -> None:
        """Removes the checkpoints that the trial removed, past keep_checkpoints_num."""
        for path in by_step(self.run / "checkpoints") if kept else []:
            if path.name not in kept:
                shutil.rmtree(path)


def _stamps(run: Path) -> dict[str, tuple[int, int]]:
    files = {str(path.relative_to(run)): path.stat() for path in run.rglob("*") if path.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items() if "/." not in f"/{name}"}
