"""Which releases of torch Lazuli runs on."""

import re

OLDEST = (2, 10)
NEWEST_TESTED = (2, 16)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check(version: str) -> None:
    if _release(version) < OLDEST:
        oldest = "{}.{}".format(*OLDEST)
        raise ImportError(
            f"Lazuli needs torch {oldest} or later, but this is torch {version}. "
            f'Run `pip install "torch>={oldest}"`.'
        )


def advice_if_untested(version: str) -> str:
    """A newer torch is tried, since most work. This is for when it has not."""
    if _release(version) <= NEWEST_TESTED:
        return ""
    newest = "{}.{}".format(*NEWEST_TESTED)
    return (
        f"This Lazuli was tested up to torch {newest}. "
        f'Upgrade lazuli-xla, or run `pip install "torch=={newest}.*"`.'
    )


if __name__ == "__main__":  # For `make wheel TORCH_RELEASES=all`.
    print(*(f"{OLDEST[0]}.{minor}" for minor in range(OLDEST[1], NEWEST_TESTED[1] + 1)))
