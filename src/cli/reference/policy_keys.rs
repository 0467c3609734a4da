//! Writes the page of a policy's keys, from its JSON Schema.

use serde_json::Value;

use super::sentence;

const OPENING: &str = "# Policy keys

This page lists every key of a policy file, which is written in TOML. A key that is absent is \
inherited from the policy that the file extends. A key that is not listed here is refused. \
`agentnode policy schema` prints the same as a JSON Schema, for editors.

## Top level
";

pub fn page() -> String {
    let schema = serde_json::to_value(crate::policy::schema()).unwrap();
    format!("{OPENING}{}", keys_of(&schema, ""))
}

/// The rows of a table's plain keys, and then a section for each table in it.
fn keys_of(table: &Value, prefix: &str) -> String {
    let mut rows = String::from("\n| Key | Type | Meaning |\n|---|---|---|\n");
    let mut sections = String::new();
    for (key, schema) in table["properties"].as_object().unwrap() {
        let meaning = sentence(schema["description"].as_str().unwrap_or_default());
        let path = format!("{prefix}{key}");
        let (heading, inner) = if schema["properties"].is_object() {
            (format!("[{path}]"), schema)
        } else if schema["items"]["properties"].is_object() {
            (format!("[[{path}]]"), &schema["items"])
        } else if schema["additionalProperties"]["properties"].is_object() {
            (format!("[{path}.NAME]"), &schema["additionalProperties"])
        } else {
            rows += &format!("| `{key}` | {} | {meaning} |\n", type_of(schema));
            continue;
        };
        sections += &format!("\n## `{heading}`\n");
        if !meaning.is_empty() {
            sections += &format!("\n{meaning}\n");
        }
        sections += &keys_of(inner, &format!("{path}."));
    }
    rows + &sections
}

fn type_of(schema: &Value) -> String {
    let kinds = match &schema["type"] {
        Value::Array(kinds) => kinds.clone(),
        kind => vec![kind.clone()],
    };
    let mut names = Vec::new();
    for kind in &kinds {
        match kind.as_str().expect("each key has a type") {
            "null" => {}
            "array" => names.push(format!("list of {}s", type_of(&schema["items"]))),
            "object" => names.push(format!(
                "table of {}s",
                type_of(&schema["additionalProperties"])
            )),
            plain => names.push(plain.into()),
        }
    }
    names.join(" or ")
}
