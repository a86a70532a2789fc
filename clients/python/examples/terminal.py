"""Talks to an interactive program."""

from sandboxd import Sandbox

with Sandbox(workspace=None) as box, box.terminal(["python3", "-q"], env={"PYTHON_BASIC_REPL": "1"}) as python:
    python.expect(">>> ")
    python.send_line("6 * 7")
    print("6 * 7 =", python.expect(r"(\d+)\n")[1])
