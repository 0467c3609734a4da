"""Inspect's own checks of a sandbox, and a real evaluation."""

import inspect_ai
import pytest
from agentnode_sandbox.adapters.inspect import AgentnodeConfig, AgentnodeSandbox
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxUserUnsupportedError, sandbox
from inspect_ai.util._sandbox.self_check import *

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request, shared_node):
    if request.node.originalname in NEED_ROOT:
        reason = "it adds a user, as root"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    environments = await AgentnodeSandbox.sample_init("checks", None, {})
    yield environments["default"]
    await AgentnodeSandbox.sample_cleanup("checks", None, environments, False)


def scripted(messages, *_):
    """It adds the numbers in its sample's file, and gets the third sample wrong."""
    steps = [
        ("bash", {"command": "awk '{ sum += $1 } END { print sum }' numbers >answer; cat answer"}),
        ("text_editor", {"command": "create", "path": "/workspace/note", "file_text": "done"}),
    ]
    if "third" in messages[0].text:
        steps[0] = ("bash", {"command": "curl -sS answers.test >answer"})
    done = sum(message.role == "tool" for message in messages)
    output = ModelOutput.for_tool_call("m", *steps[done]) if done < 2 else ModelOutput.from_content("m", "Done.")
    output.usage = ModelUsage()
    return output


@scorer(metrics=[accuracy()])
def answer_in_the_sandbox():
    async def score(state, target):
        answer, note = await sandbox().read_file("answer"), await sandbox().read_file("note")
        return Score(value=answer.strip() == target.text and note == "done")

    return score


def test_an_evaluation_scores_its_samples_in_our_sandboxes(node):
    samples = [
        Sample(
            input=f"Add up the {place} file.", target=str(n + 1), files={"numbers": f"{n}\n1\n"}, setup="touch ready"
        )
        for n, place in enumerate(["first", "second", "third", "fourth"])
    ]
    task = inspect_ai.Task(
        dataset=samples,
        solver=[use_tools(bash(), text_editor()), generate()],
        scorer=answer_in_the_sandbox(),
        sandbox=("agentnode", AgentnodeConfig(memory="1g", deny=["b.test"])),
    )
    [log] = inspect_ai.eval(task, model=get_model("mockllm/model", custom_outputs=scripted), display="none")
    assert log.status == "success", log.error
    assert [sample.scores["answer_in_the_sandbox"].value for sample in log.samples] == [True, True, False, True]
    assert read_eval_log(log.location).eval.sandbox.config.memory == "1g"
    receipts = [node.receipt(path.stem) for path in (node.state / "receipts").glob("*.json")]
    assert sorted(len(receipt["egress"]["denied"]) for receipt in receipts) == [0, 0, 0, 1]
    assert node.containers() == []
