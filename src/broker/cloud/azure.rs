//! Azure: OpenAI's models, and Anthropic's through Foundry. Both take a deployment's name as the model.

use super::login::Login;
use super::parts::{address, check_id, host_label, not_set_up};
use super::place::Place;
use crate::broker::Refusal;
use crate::broker::key::Scheme;
use crate::broker::request::{Draft, Layout};
use crate::error::Result;
use crate::policy::Dialect;
use crate::state::variable;

const RESOURCE: &str = "ANTHROPIC_FOUNDRY_RESOURCE";
/// With a dated version, these have the deployment in their path.
const BY_DEPLOYMENT: [&str; 2] = ["/chat/completions", "/embeddings"];

enum Azure {
    Foundry,
    OpenAi,
    /// The older API, in this version.
    DatedOpenAi(String),
}

pub fn place(dialect: Dialect) -> Result<Place> {
    if dialect == Dialect::Anthropic {
        return foundry();
    }
    let mut address = address(&["AZURE_OPENAI_ENDPOINT"], || {
        Err(not_set_up(
            "azure has no endpoint for OpenAI's models",
            "set AZURE_OPENAI_ENDPOINT to https://RESOURCE.openai.azure.com",
        ))
    })?;
    address.url = format!("{}/openai", resource_of(&address.url));
    let layout = match variable("OPENAI_API_VERSION") {
        Some(version) if version.starts_with("20") => Azure::DatedOpenAi(version),
        _ => Azure::OpenAi,
    };
    Ok(Place {
        dialect,
        address,
        layout: Box::new(layout),
        key_variables: Some(&["AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"]),
        key_scheme: Scheme::AzureApiKey,
        skip_variable: None,
        login: Login::Entra,
    })
}

/// Azure's portal shows the endpoint bare, and with the path and query of a call.
fn resource_of(endpoint: &str) -> &str {
    for call in ["/openai/v1", "/openai/deployments/", "/openai/responses"] {
        if let Some((resource, _)) = endpoint.split_once(call) {
            return resource;
        }
    }
    endpoint.trim_end_matches('/').trim_end_matches("/openai")
}

fn foundry() -> Result<Place> {
    let address = address(&["ANTHROPIC_FOUNDRY_BASE_URL"], || {
        let Some(resource) = variable(RESOURCE) else {
            let fix = format!("set {RESOURCE} to the name of your Foundry resource");
            return Err(not_set_up(
                "azure has no endpoint for Anthropic's models",
                &fix,
            ));
        };
        let resource = host_label(RESOURCE, &resource)?;
        Ok(format!(
            "https://{resource}.services.ai.azure.com/anthropic"
        ))
    })?;
    Ok(Place {
        dialect: Dialect::Anthropic,
        address,
        layout: Box::new(Azure::Foundry),
        key_variables: Some(&["ANTHROPIC_FOUNDRY_AUTH_TOKEN", "ANTHROPIC_FOUNDRY_API_KEY"]),
        key_scheme: Scheme::AnthropicApiKey,
        skip_variable: Some("CLAUDE_CODE_SKIP_FOUNDRY_AUTH"),
        login: Login::Entra,
    })
}

impl Layout for Azure {
    /// A deployment is named for its model, unless its owner chose otherwise.
    fn model_id(&self, model: &str) -> String {
        model.into()
    }

    /// A data zone costs more, but nothing that the host sees tells which kind a deployment is.
    fn price_factor(&self, _: &str) -> f64 {
        1.0
    }

    fn rewrite(&self, draft: &mut Draft, id: &str) -> Result<(), Refusal> {
        if draft.body.is_object() {
            check_id(id, "._-")?;
            draft.body["model"] = id.into();
        }
        match self {
            Self::Foundry => {}
            Self::OpenAi => draft.path.insert_str(0, "/v1"),
            Self::DatedOpenAi(version) => {
                if BY_DEPLOYMENT.contains(&draft.path.as_str()) {
                    draft.path.insert_str(0, &format!("/deployments/{id}"));
                }
                draft.query.push(("api-version".into(), version.clone()));
            }
        }
        Ok(())
    }
}
