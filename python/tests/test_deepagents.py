"""The sandbox suite of `langchain-tests`, and a real deep agent."""

import pytest
from agentnode_sandbox import Sandbox
from agentnode_sandbox.adapters.deepagents import AgentnodeBackend, backend_for
from conftest import PROVIDER_KEY, scripted_provider
from deepagents import create_deep_agent
from langchain_anthropic import ChatAnthropic
from langchain_tests.integration_tests import SandboxIntegrationTests

# These fail in deepagents' own code, on any backend.
WHOLE_PATHS = "deepagents gives whole paths, and the suite wants relative ones"
DIFFERENCES = {
    "test_glob": WHOLE_PATHS,
    "test_glob_basic_pattern": WHOLE_PATHS,
    "test_glob_hidden_files_explicitly": WHOLE_PATHS,
    "test_glob_with_character_class": WHOLE_PATHS,
    "test_glob_with_question_mark": WHOLE_PATHS,
    "test_glob_with_directories": "deepagents lists no directories",
    "test_write_existing_file_fails": "deepagents overwrites a file",
}


@pytest.fixture(autouse=True)
def known_differences(request):
    if reason := DIFFERENCES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, shared_node):
        with Sandbox() as box:
            yield AgentnodeBackend(box)


def test_a_deep_agent_runs_its_commands_in_the_sandbox(node):
    call = '{"command": "id -u >user; echo $((6 * 7)) >&2"}'
    with scripted_provider("--tool", "execute", "--run", call) as url, Sandbox() as box:
        model = ChatAnthropic(model="claude-sonnet-4-6", api_key=PROVIDER_KEY, base_url=url)
        state = create_deep_agent(model, backend=backend_for(box)).invoke({"messages": ["go"]})
        assert box.read_file("user") == b"1000\n"
        assert AgentnodeBackend(box).execute("sleep 100", timeout=1).exit_code == 124
    assert "42" in state["messages"][-2].text


def test_a_long_result_is_saved_in_the_sandbox_and_kept_out_of_the_context(node):
    with scripted_provider("--tool", "execute", "--run", '{"command": "seq 50000"}') as url, Sandbox() as box:
        model = ChatAnthropic(model="claude-sonnet-4-6", api_key=PROVIDER_KEY, base_url=url)
        state = create_deep_agent(model, backend=backend_for(box)).invoke({"messages": ["go"]})
        assert "\n49999\n" in box.exec("cat /tmp/large_tool_results/*").stdout
    assert len(state["messages"][-2].text) < 5000
