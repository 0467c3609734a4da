//! Keys of a manifest that look misspelled. The format is open, so such a key is ignored, and not
//! refused.

use serde_json::Value;

use super::manifest::{FILE, Manifest};

/// Each table, and the keys of it that are read. `*` is every item of a list.
const READ: [(&str, &str); 16] = [
    (
        "",
        "package_type runtime entrypoint capabilities permissions env_requirements mcp_server agent connector",
    ),
    ("capabilities", "tools"),
    (
        "capabilities.tools.*",
        "name entrypoint description input_schema capability_id",
    ),
    ("env_requirements.*", "name required"),
    (
        "permissions",
        "network filesystem code_execution data_access user_approval",
    ),
    ("permissions.network", "level allowed_domains"),
    ("permissions.filesystem", "level"),
    ("permissions.code_execution", "level"),
    ("permissions.data_access", "level"),
    ("permissions.user_approval", "required"),
    ("mcp_server", "command install env_keys allowed_domains"),
    (
        "agent",
        "entrypoint goal system_prompt tool_access pre_approved_actions limits termination llm_access orchestration",
    ),
    (
        "agent.limits",
        "max_tool_calls max_runtime_seconds max_iterations",
    ),
    ("agent.tool_access", "allowed_packages"),
    (
        "agent.llm_access",
        "enabled max_calls max_input_chars max_output_chars allowed_models",
    ),
    ("agent.orchestration", "mode steps"),
];

fn tables_at<'a>(top: &'a Value, path: &str) -> Vec<&'a Value> {
    path.split_terminator('.')
        .fold(vec![top], |tables, key| match key {
            "*" => tables
                .into_iter()
                .filter_map(Value::as_array)
                .flatten()
                .collect(),
            _ => tables.into_iter().map(|table| &table[key]).collect(),
        })
}

fn is_near(typed: &str, known: &str) -> bool {
    strsim::damerau_levenshtein(&typed.to_lowercase(), known) <= 1 + known.len() / 14
}

impl Manifest {
    /// A warning for each key that looks misspelled.
    pub fn typos(&self) -> Vec<String> {
        typos(&self.0)
    }
}

fn typos(manifest: &Value) -> Vec<String> {
    let mut warnings = Vec::new();
    for (path, read) in READ {
        for table in tables_at(manifest, path)
            .into_iter()
            .filter_map(Value::as_object)
        {
            let absent = || read.split(' ').filter(|key| !table.contains_key(*key));
            for key in table
                .keys()
                .filter(|key| !read.split(' ').any(|known| known == *key))
            {
                let place = if path.is_empty() {
                    FILE.into()
                } else {
                    format!("{path} of {FILE}")
                };
                if let Some(meant) = absent().find(|known| is_near(key, known)) {
                    warnings.push(format!(
                        "warning: `{key}` in {place} is ignored; did you mean `{meant}`?"
                    ));
                }
            }
        }
    }
    warnings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_near_miss_is_named_and_another_key_is_not() {
        let manifest = json!({
            "Runtime": "mcp", "summary": "", "tags": [],
            "permissions": {"network": {"level": "restricted", "allowed-domains": []}},
            "capabilities": {"tools": [{"name": "a", "entry_point": "a", "input_schema": {}, "output_schema": {}}]},
        });
        assert_eq!(
            typos(&manifest),
            [
                "warning: `Runtime` in agentnode.yaml is ignored; did you mean `runtime`?",
                "warning: `entry_point` in capabilities.tools.* of agentnode.yaml is ignored; did you mean `entrypoint`?",
                "warning: `allowed-domains` in permissions.network of agentnode.yaml is ignored; did you mean `allowed_domains`?",
            ]
        );
    }
}
