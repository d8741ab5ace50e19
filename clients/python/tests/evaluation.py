"""An evaluation whose model runs its sandbox out of memory. It prints what it was told, as JSON.

It does not import the provider, so Inspect must find that by its entry point.
"""

from __future__ import annotations

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageTool, ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import Tool, tool
from inspect_ai.util import sandbox


@tool
def shell() -> Tool:
    async def execute(line: str) -> str:
        """Runs a line of shell.

        Args:
            line: The line.
        """
        return (await sandbox().exec(["sh", "-c", line])).stdout

    return execute


def main() -> None:
    lines = ["cat notes.txt", "echo >/tmp/grow; sleep 600"]
    outputs = [ModelOutput.for_tool_call("mockllm", "shell", {"line": line}) for line in lines]
    outputs.append(ModelOutput.from_content("mockllm", "It has died."))
    for output in outputs:
        # Without this the mock counts tokens, with a vocabulary that it downloads.
        output.usage = ModelUsage()
    task = Task(
        dataset=[Sample("Go on.", files={"notes.txt": "hello"})],
        solver=[use_tools(shell()), generate()],
        sandbox=("sandbox-driver", sys.argv[1]),
    )
    [log] = eval(task, model=get_model("mockllm/model", custom_outputs=outputs), display="none")
    assert log.status == "success" and log.samples, log.error
    [sample] = log.samples
    told = [message for message in sample.messages if isinstance(message, ChatMessageTool)]
    report = {
        "tools": [[m.error.type, m.error.message] if m.error else m.text for m in told],
        "warnings": [event.message.message for event in sample.events if event.event == "logger"],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
