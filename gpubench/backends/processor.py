"""The host's processor, on which NumPy, PoCL and Mesa all run."""

import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_USUAL_CACHE_BYTES = 32 << 20


def processor_name() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return platform.processor() or platform.machine()


def processor_cache_bytes() -> int:
    """The last level of cache, as Linux reports it; elsewhere, a usual size."""
    with suppress(OSError, ValueError):
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) * 1024
    return _USUAL_CACHE_BYTES
