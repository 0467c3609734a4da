import json
from pathlib import Path


def test_the_real_agent_works_in_a_sandbox_and_submits(node, monkeypatch):
    # It makes a directory in HOME when it is imported.
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments import get_environment
    from minisweagent.models.test_models import DeterministicModel, make_output

    monkeypatch.setenv("PRIVATE", "canary-of-the-host")
    node.write("sum.py", "print(1 - 1)\n")
    node.commit()
    config = get_config_from_spec("default")
    chosen = {
        "environment_class": "agentnode_sandbox.adapters.mini_swe_agent.Environment",
        "workspace": ".",
        "timeout": 1,
    }
    environment = get_environment({**config["environment"], **chosen})
    commands = [
        "echo begun >&2; sleep 100",
        "[[ $PAGER ]] && sed -i s/-/+/ sum.py",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; python3 sum.py",
    ]
    model = DeterministicModel(outputs=[make_output("Next.", [{"command": command}]) for command in commands])
    agent = DefaultAgent(model, environment, **config["agent"])
    ended = agent.run("Mend the sum.")
    assert (ended["exit_status"], ended["submission"]) == ("Submitted", "2\n")
    assert "begun" in agent.messages[3]["content"] and "-1" in agent.messages[3]["content"]
    assert "canary-of-the-host" not in json.dumps([agent.serialize(), environment.get_template_vars()])
    environment.cleanup()
    assert "+print(1 + 1)" in environment.sandbox.diff() and Path("sum.py").read_text() == "print(1 - 1)\n"
