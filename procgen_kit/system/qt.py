"""Loads Qt 5, which Procgen draws with. `run.sh` runs this file, so it imports nothing of the kit."""

import ctypes
import sys
from contextlib import suppress
from importlib import metadata

SYSTEM_FIX = "sudo apt-get install libqt5gui5 (Fedora: sudo dnf install qt5-qtbase-gui)"


def load() -> tuple[str, str] | None:
    """Takes the system's Qt, or else that of the wheel PyQt5-Qt5. If neither loads: why, and the fix."""
    with suppress(OSError):
        ctypes.CDLL("libQt5Gui.so.5")
        return None
    try:
        folder = metadata.distribution("PyQt5-Qt5").locate_file("PyQt5/Qt5/lib")
        for name in ("libQt5Core.so.5", "libQt5Gui.so.5"):
            ctypes.CDLL(f"{folder}/{name}", ctypes.RTLD_GLOBAL)
    except metadata.PackageNotFoundError:
        fix = f"Run: {sys.executable} -m pip install PyQt5-Qt5==5.15.19 (x86-64 only), or {SYSTEM_FIX}."
        return "Procgen draws with Qt 5, which is missing.", fix
    except OSError as error:
        fix = (
            "Ask for the system's libGL and glib (Debian: libgl1 libglib2.0-0). Without root, install "
            "conda-forge's libgl and libglib, and add their lib folder to LD_LIBRARY_PATH."
        )
        return f"Qt's wheel needs {str(error).partition(':')[0]}, which is missing.", fix
    return None


if __name__ == "__main__":
    problem = load()
    sys.exit(problem and " ".join(problem))
