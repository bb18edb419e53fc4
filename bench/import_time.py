"""Times `import torch_xla` and the README's script beside `import torch`, as whole processes.

python bench/import_time.py [--rounds 7]
make bench-start    The same for the wheel, on each of its releases of torch, with no compiler or cache.
"""

import argparse
import importlib.metadata
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path


def readme_script() -> str:
    text = (Path(__file__).parents[1] / "README.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return next(block for block in blocks if "torch.optim" in block)


def measure(source: str) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time."""

    def now() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    wall, cpu = now()
    subprocess.run([sys.executable, "-c", source], stdout=subprocess.DEVNULL, check=True)
    end_wall, end_cpu = now()
    return end_wall - wall, end_cpu - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    count = parser.parse_args().rounds
    if count < 1:
        parser.error("--rounds must be at least 1")
    programs = {name: name for name in ("import torch", "import torch_xla")} | {"README": readme_script()}
    measure(programs["README"])  # Builds the adapter and the bytecode, if need be.
    rounds = [{name: measure(source) for name, source in programs.items()} for _ in range(count)]

    title = f"torch {importlib.metadata.version('torch')}"
    print(f"{title:<18}{'median s':>10}{'range':>14}{'CPU s':>8}{'beyond torch':>14}")
    for name in programs:
        wall, cpu = zip(*(times[name] for times in rounds), strict=True)
        added = statistics.median(times[name][0] - times["import torch"][0] for times in rounds)
        spread = f"{min(wall):.2f} to {max(wall):.2f}"
        print(
            f"{name:<18}{statistics.median(wall):>10.2f}{spread:>14}{statistics.median(cpu):>8.2f}{added:>14.2f}"
        )


if __name__ == "__main__":
    main()
