"""Runs PyTorch's OpInfo database on "xla" against the CPU.

    python tests/opinfo add 'nn.functional.*pool*'      # Entries by name or pattern, in float32.
    python tests/opinfo sort --dtypes all --samples 0   # Every dtype and every sample.
    python tests/opinfo cumsum --forms out,special -v   # Some forms, with each failure in full.
    python tests/opinfo --part 40 --seed 3              # A seeded choice of entries and dtypes.
    python tests/opinfo 'fft.*' --backend xla           # As an accelerator computes them.

Each line gives an entry, a dtype and one of:

    match      as on the CPU, with no fallback
    fallback   as on the CPU, but the host computed the operators named
    mismatch   a value, dtype, shape, stride, device, gradient, argument or error differs
    error      "xla" raised where the CPU does not
    crash      the process died or hung; the run goes on in a new one

The status is 1 if a failure is not in known_failures.py, or if one that is listed there passes.
Loading the database takes 10 to 20 s, so give one run many names.
"""

import argparse
import collections
import dataclasses
import fnmatch
import json
import pathlib
import random
import sys
import warnings

import torch

import lazuli.runtime
from opinfo import cases, known_failures, table, workers
from opinfo.check import Verdict, check_entry


def _choices(allowed):
    def parse(text):
        chosen = list(allowed) if text == "all" else text.split(",")
        if unknown := [name for name in chosen if name not in allowed]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of all, {', '.join(allowed)}")
        return chosen

    return parse


def _parser():
    parser = argparse.ArgumentParser(
        "python tests/opinfo", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="entries or patterns; a name includes its variants")
    add("--dtypes", type=_choices(cases.DTYPES), default=["float32"], help="comma-separated, or all")
    add("--forms", type=_choices(cases.FORMS), default=list(cases.FORMS), help=", ".join(cases.FORMS))
    add("--backend", choices=("executor", "reference", "xla"), default="executor", help="of the CPU device")
    add("--padded", action="store_true", help="pad every dimension from 2 up, with NaN, -1 or True")
    add("--samples", type=int, help="at most so many an entry, 0 for all (16 in float32, else 4)")
    add("--part", type=int, help="run only so many of the pairs of entry and dtype")
    add("--seed", type=int, default=0, help="chooses the part")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--timeout", type=float, default=600, help="seconds after which an entry counts as hung")
    add("--resume", type=pathlib.Path, help="keep verdicts in this file, and skip those that it has")
    add("--table", type=pathlib.Path, help="rewrite the support table at the end of this page")
    add("-v", "--verbose", action="store_true", help="print every failing case in full")
    return parser


def _select(parser, options, entries):
    names = set()
    for pattern in options.names:
        found = [name for name, op in entries.items() if fnmatch.filter((name, op.name), pattern)]
        if not found:
            parser.error(f"no entry matches {pattern}")
        names.update(found)
    pairs = [(name, dtype) for name in sorted(names) for dtype in options.dtypes]
    pairs = [(name, dtype) for name, dtype in pairs if cases.runs_on_cpu(entries[name], dtype)]
    if options.part is not None:
        # A rank of its own for each pair keeps the part much the same when torch adds entries.
        pairs.sort(key=lambda pair: random.Random(f"{options.seed} {pair}").random())
        pairs = sorted(pairs[: options.part])
    return pairs


def _saved_verdicts(path):
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {(saved["entry"], saved["dtype"]): Verdict(**saved) for saved in map(json.loads, lines)}


def _describe(verdict, verbose):
    notes = [", ".join(verdict.fallbacks)] if verdict.status == "fallback" else []
    if verdict.shapes_only:
        notes.append("(random or uninitialised: shapes and dtypes only)")
    if reason := known_failures.reason_for(verdict.entry, verdict.dtype):
        notes.append(f"(known: {reason})")
    lines = [f"{verdict.entry:48} {verdict.dtype:10} {verdict.status:9} {' '.join(notes)}".rstrip()]
    shown = verdict.failures if verbose else [] if reason else verdict.failures[:2]
    lines += [f"    {text if verbose else ' '.join(text.split())[:420]}" for text in shown]
    return "\n".join(lines)


def _surprises(verdicts, options):
    """A listed failure need not show in a run that is narrower than the one that the list describes."""
    has_all_forms = set(options.forms) == set(cases.FORMS)
    for verdict in verdicts:
        is_thorough = has_all_forms and verdict.samples == known_failures.samples_for(verdict.dtype)
        is_thorough &= verdict.entry not in known_failures.DEPEND_ON_THE_PROCESSOR
        is_listed = known_failures.reason_for(verdict.entry, verdict.dtype) is not None
        if verdict.failures and not is_listed:
            yield f"fails and is not listed: {verdict.entry} {verdict.dtype}"
        elif is_listed and not verdict.failures and is_thorough:
            yield f"passes but is listed: {verdict.entry} {verdict.dtype}"


def main():
    parser = _parser()
    options = parser.parse_args()
    if (options.samples or 0) < 0 or options.jobs < 1:
        parser.error("--samples must be at least 0 and --jobs at least 1")
    torch.set_num_threads(1)  # A thread pool would not survive the fork.
    entries = cases.load_entries()
    warnings.simplefilter("ignore")
    pairs = _select(parser, options, entries)
    verdicts = _saved_verdicts(options.resume)

    def limit(dtype):
        return known_failures.samples_for(dtype) if options.samples is None else options.samples

    def check(pair):
        name, dtype = pair
        lazuli.runtime.set_cpu_backend(options.backend)
        lazuli.runtime.set_padding("always" if options.padded else "changing")
        return check_entry(entries[name], dtype, options.forms, limit(dtype))

    remaining = [pair for pair in pairs if pair not in verdicts]
    # An error can leave work pending that would fail the next entry too.
    finished = workers.run(check, remaining, options.jobs, options.timeout, lambda v: v.status == "error")
    for pair, verdict in finished:
        if isinstance(verdict, workers.Lost):
            verdict = Verdict(*pair, limit(pair[1]), "crash", failures=[verdict.cause])
        verdicts[pair] = verdict
        print(_describe(verdict, options.verbose), flush=True)
        if options.resume:
            with options.resume.open("a") as saved:
                print(json.dumps(dataclasses.asdict(verdict)), file=saved)

    selected = [verdicts[pair] for pair in pairs]
    counts = collections.Counter(verdict.status for verdict in selected)
    print(f"{len(selected)} run:", ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    if options.table:
        table.write(options.table, selected)
    surprises = list(_surprises(selected, options))
    for surprise in surprises:
        print(surprise, file=sys.stderr)
    return int(bool(surprises))
