"""Lets commands work on a copy, approves each step, and takes the changes after a look at them."""

import tempfile
from pathlib import Path

from sandboxd import Approval, Sandbox


def approve(approval: Approval) -> bool:
    print(f"allowing {approval.command}: {approval.detail}")
    return True


with tempfile.TemporaryDirectory() as project:
    notes = Path(project, "notes.txt")
    notes.write_text("draft\n")
    with Sandbox(project, copy_on_write=True, approval="ask", on_approval=approve) as box:
        box.run("echo final > notes.txt")
        print(box.diff())
        box.apply()
    print("the host now has:", notes.read_text())
