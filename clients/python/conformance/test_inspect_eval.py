"""A whole Inspect evaluation, in a process that finds the provider by its entry point."""

import os
import subprocess
import sys

EVALUATION = """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

def said(output):
    # Without a count, the mock model would download a tokenizer.
    return ModelOutput.model_validate(output.model_dump() | {"usage": {"total_tokens": 1}})

turns = [
    said(ModelOutput.for_tool_call("mock", "bash", {"command": "cat given made; echo $FROM_PROFILE"})),
    said(ModelOutput.from_content("mock", "done")),
]
sample = Sample("go", files={"given": "one "}, setup="printf 'two ' > made")
task = Task([sample], solver=[use_tools(bash()), generate()], sandbox=("sandboxd", "profile.toml"))
(log,) = eval(task, get_model("mockllm/model", custom_outputs=turns), display="none")
assert log.status == "success", log.error
print(log.samples[0].messages[2].text)

@solver
def report():
    async def solve(state, generate):
        print((await sandbox().exec(["sh", "-c", "echo $(cat given) as $(whoami)"])).stdout)
        return state
    return solve

# A task that was written for Docker.
task = Task([Sample("go", files={"given": "composed"})], solver=report(), sandbox=("docker", "compose.yaml"))
(log,) = eval(task, "mockllm/model", sandbox="sandboxd", display="none")
assert log.status == "success", log.error
"""


def test_tasks_run_under_a_profile_and_a_compose_file(image, tmp_path):
    (tmp_path / "compose.yaml").write_text(f"services: {{default: {{image: '{image}', network_mode: none}}}}")
    (tmp_path / "profile.toml").write_text('[env]\nset = { FROM_PROFILE = "three" }\n')
    variables = os.environ | {"XDG_DATA_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", EVALUATION], cwd=tmp_path, env=variables, text=True)
    assert "one two three" in shown
    assert "composed as ann" in shown
