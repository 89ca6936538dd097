"""Clears up after a private Ray once its driver has gone, even by SIGKILL: `reaper.py FOLDER DRIVER_PID`.

Ray's agents would linger, trying to report to a server that has died, and its folder would stay.
The driver holds this process's stdin open. Ray's processes are those that write into the folder.
"""

import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    driver = sys.argv[2]
    sys.stdin.read()
    # Ray ends a driver on the spot, and without a word, if it uses the store of a node that has died.
    for log in folder.glob(f"session_latest/logs/python-core-driver-*_{driver}.log"):
        if re.search("plasma store is failed|local Raylet is dead", log.read_text(errors="replace")[-4000:]):
            print(
                "Ray's node process (raylet) died, and took this command with it. The kernel may have "
                "killed it for lack of memory. Repeat the command to go on from any checkpoint.",
                file=sys.stderr,
            )
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            for descriptor in Path("/proc", process, "fd").iterdir() if process != driver else ():
                if descriptor.lstat().st_mode & 0o200 and folder in descriptor.readlink().parents:
                    os.kill(int(process), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
