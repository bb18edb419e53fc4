"""Text that must stay as it is.

After a change that is meant, run with LAZULI_UPDATE_GOLDEN=1 and read the diff.
"""

import os


def assert_matches_golden(text, path):
    if os.environ.get("LAZULI_UPDATE_GOLDEN"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert text == path.read_text()
