"""What a model should be told about a result, in a framework that has room only for its output."""

from ._results import Result


def remarks(result: Result) -> str:
    lines = [f"{denial.kind} denied: {denial.target}: {denial.hint}" for denial in result.denials]
    if result.truncated:
        lines.append(f"{result.dropped_bytes} bytes were left out of the middle of the output")
    if result.timed_out:
        lines.append("the command ran out of time and was killed")
    # A command that succeeds may be a framework's own, whose output is parsed.
    return "" if result.ok and not result.truncated else "".join(f"\n[sandboxd: {line}]" for line in lines)
