"""Runs commands in a sandbox around the current directory."""

from sandboxd import Sandbox

with Sandbox() as box:
    result = box.run("echo hello")
    print(f"exit code {result.exit_code}: {result.stdout}")

    # A failure is a result too, and says what the sandbox refused.
    for denial in box.run(["touch", "/usr/new"]).denials:
        print(denial.target, denial.hint)
