"""Names a line of a test as Lazuli does, so that the test need not count lines."""

import inspect


def line_of(function, text):
    """The one line of `function` that holds `text`, as "file:number"."""
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if text in line]
    return f"{inspect.getsourcefile(function)}:{number}"
