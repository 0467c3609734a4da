//! A real SDK drives an agent through `agentnode shim`.

use crate::harness::Ran;
use crate::harness::packages::downloaded;
use crate::harness::provider::{KEY_PARTS, Provider, last_request, with_agent};

const SDK_CLIENT: &str = "
import asyncio, sys
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, PermissionResultAllow, ResultMessage
async def allow(tool, arguments, _):
    print('asked', tool)
    return PermissionResultAllow()
async def main():
    options = ClaudeAgentOptions(cli_path=sys.argv[1], can_use_tool=allow, include_partial_messages=True,
        permission_mode='default', extra_args={'append-system-prompt-file': '../prompt.txt'})
    async with ClaudeSDKClient(options) as client:
        for prompt in ('remember the zebra', 'and the giraffe'):
            await client.query(prompt)
            messages = [message async for message in client.receive_response()]
            print(any(type(it).__name__ == 'StreamEvent' for it in messages), messages[-1].result)
asyncio.run(main())";

#[test]
fn the_python_agent_sdk_holds_a_conversation_through_the_shim_with_no_key_inside() {
    let [first, second] = KEY_PARTS;
    let search = format!(
        "cat /proc/[0-9]*/environ 2>/dev/null | grep -ac -f <(printf %s%s {first} {second}) > found; echo $ANTHROPIC_API_KEY >> found"
    );
    let provider = Provider::running(&search);
    let node = with_agent(&provider);
    node.write("../prompt.txt", "Speak like an okapi.");
    node.agentnode("shim claude -- --budgt 1")
        .fails(2, "--budgt");
    let shim = node.agentnode("shim claude -- --budget 5 --apply").ok();
    let python = downloaded("clients/bin/python");
    let ran = Ran::of(
        node.program(python.to_str().unwrap())
            .args(["-c", SDK_CLIENT, shim.trim()]),
    );
    assert_eq!(ran.ok(), "asked Bash\nTrue MOCK_DONE\n".repeat(2));
    assert!(
        ["okapi", "zebra", "giraffe"]
            .iter()
            .all(|word| last_request(&provider).contains(word))
    );
    assert_eq!(node.read("found").unwrap(), "0\nagentnode-brokered-0\n");
    node.assert_nothing_left();
}
