//! Mistakes in `config.json`.

use crate::harness::Node;

#[test]
fn a_slip_in_the_settings_is_named_and_never_read_as_a_default() {
    let node = Node::new();
    node.write_package("otter", "", "def run(): pass");
    for (settings, cause) in [
        (
            r#"{"permisions": {"network": "deny"}}"#,
            "did you mean `permissions`?",
        ),
        (
            r#"{"permissions": {"netwrok": "deny"}}"#,
            "did you mean `permissions.network`?",
        ),
        (
            r#"{"permissions": {"network": "deny",}}"#,
            "a comma too many",
        ),
        ("// mine\n{}", "no comments"),
        ("```json\n{}\n```", "Markdown"),
        ("{“a”: 1}", "curly quotes"),
        (" \n", "empty"),
    ] {
        node.write("../state/config.json", settings);
        node.agentnode("install ./otter --trust verified --yes")
            .fails(1, cause);
        assert!(node.agentnode("config list").stderr.contains(cause));
    }
}
