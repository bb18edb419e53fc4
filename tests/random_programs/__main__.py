import os
import pathlib
import sys

os.environ.update(LAZULI_DISK_CACHE_MIB="0", PJRT_DEVICE="CPU")

# Running a folder puts it first on the path; its parent has this package and the harness.
sys.path[0] = str(pathlib.Path(__file__).resolve().parents[1])

from random_programs.command import main  # noqa: E402

sys.exit(main())
