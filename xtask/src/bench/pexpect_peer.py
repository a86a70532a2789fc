"""For each line of input, has bash run `echo hi` through pexpect, and prints how many milliseconds that took."""

import os
import sys
import time

import pexpect

PROMPT = "ready> "

shell = pexpect.spawn("bash", ["--norc"], env={**os.environ, "PS1": PROMPT, "HISTFILE": ""})
shell.delaybeforesend = None
shell.expect_exact(PROMPT)
for _ in sys.stdin:
    start = time.perf_counter()
    shell.sendline("echo hi")
    shell.expect_exact(PROMPT)
    elapsed = time.perf_counter() - start
    assert shell.before.count(b"hi") == 2, shell.before
    print(elapsed * 1000, flush=True)
shell.close()
