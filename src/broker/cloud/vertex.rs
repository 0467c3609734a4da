//! Google Vertex AI: Anthropic's models, and Gemini.

use super::login::{Login, google};
use super::parts::{
    add_anthropic_version, address, check_id, first_set, host_label, not_offered, not_set_up,
};
use super::place::Place;
use super::vertex_embeddings;
use crate::broker::Refusal;
use crate::broker::key::Scheme;
use crate::broker::request::{Draft, Layout};
use crate::broker::value::{only, remove};
use crate::error::Result;
use crate::policy::{Dialect, split_date};

const REGIONAL_FACTOR: f64 = 1.1;

struct Vertex {
    dialect: Dialect,
    project: String,
    location: String,
}

pub fn place(dialect: Dialect) -> Result<Place> {
    let is_anthropic = dialect == Dialect::Anthropic;
    // Each SDK's own variable comes first, and the other's will do.
    let mut locations = ["CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"];
    let mut projects = ["ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"];
    if !is_anthropic {
        locations.reverse();
        projects.reverse();
    }
    let Some((source, location)) = first_set(&locations) else {
        let fix = format!("set {} to `global`, or to a region", locations[0]);
        return Err(not_set_up("vertex has no region", &fix));
    };
    let location = host_label(source, &location)?;
    let host = match location.as_str() {
        "global" => "aiplatform.googleapis.com".into(),
        "us" | "eu" => format!("aiplatform.{location}.rep.googleapis.com"),
        _ => format!("{location}-aiplatform.googleapis.com"),
    };
    let address = if is_anthropic {
        address(&["ANTHROPIC_VERTEX_BASE_URL"], || {
            Ok(format!("https://{host}/v1"))
        })?
    } else {
        address(&["GOOGLE_VERTEX_BASE_URL"], || {
            Ok(format!("https://{host}"))
        })?
    };
    Ok(Place {
        dialect,
        address,
        layout: Box::new(Vertex {
            dialect,
            project: project(&projects)?,
            location,
        }),
        key_variables: None,
        key_scheme: Scheme::Bearer,
        skip_variable: is_anthropic.then_some("CLAUDE_CODE_SKIP_VERTEX_AUTH"),
        login: Login::Google,
    })
}

fn project(variables: &[&'static str]) -> Result<String> {
    let project = match first_set(variables) {
        Some((_, project)) => Some(project),
        None => google::project()?,
    };
    let fix = format!("set {} to the project's id", variables[0]);
    match project {
        Some(project) if check_id(&project, "._:-").is_ok() => Ok(project),
        Some(_) => Err(not_set_up("vertex's project is not a plain id", &fix)),
        None => Err(not_set_up("vertex has no project", &fix)),
    }
}

impl Vertex {
    fn root(&self) -> String {
        format!("/projects/{}/locations/{}", self.project, self.location)
    }

    fn rewrite_for_anthropic(&self, draft: &mut Draft, id: &str) {
        add_anthropic_version(draft, "vertex-2023-10-16");
        let target = if draft.path.ends_with("/count_tokens") {
            draft.body["model"] = id.into();
            "count-tokens:rawPredict".into()
        } else {
            remove(&mut draft.body, "model");
            if draft.body["stream"] == true {
                format!("{id}:streamRawPredict")
            } else {
                format!("{id}:rawPredict")
            }
        };
        draft.path = format!("{}/publishers/anthropic/models/{target}", self.root());
        draft.query.clear();
    }

    fn rewrite_for_gemini(&self, draft: &mut Draft, id: &str) -> Result<(), Refusal> {
        // As Google's SDK does, since Vertex's `v1` lacks fields that Gemini's has.
        let root = format!("/v1beta1{}", self.root());
        if draft.path.ends_with("/openai/chat/completions") {
            draft.body["model"] = format!("google/{id}").into();
            draft.path = format!("{root}/endpoints/openapi/chat/completions");
            return Ok(());
        }
        let Some((_, action)) = draft.path.rsplit_once(':') else {
            return Err(not_offered("Vertex", draft));
        };
        let mut action = action.to_owned();
        match action.as_str() {
            "countTokens" => {
                // Vertex takes the fields themselves, and only those that it counts.
                if let Some(request) = remove(&mut draft.body, "generateContentRequest") {
                    draft.body = only(
                        &request,
                        "contents systemInstruction tools generationConfig",
                    );
                }
            }
            "embedContent" | "batchEmbedContents" => {
                action = vertex_embeddings::rewrite(draft, id)?.into();
            }
            _ => {}
        }
        remove(&mut draft.body, "model");
        draft.path = format!("{root}/publishers/google/models/{id}:{action}");
        Ok(())
    }
}

impl Layout for Vertex {
    fn model_id(&self, model: &str) -> String {
        match split_date(model) {
            Some((name, date)) if self.dialect == Dialect::Anthropic => format!("{name}@{date}"),
            _ => model.into(),
        }
    }

    fn price_factor(&self, _: &str) -> f64 {
        if self.location == "global" {
            1.0
        } else {
            REGIONAL_FACTOR
        }
    }

    fn rewrite(&self, draft: &mut Draft, id: &str) -> Result<(), Refusal> {
        if !draft.body.is_object() {
            return Err(not_offered("Vertex", draft));
        }
        check_id(id, "._@-")?;
        if self.dialect == Dialect::Anthropic {
            self.rewrite_for_anthropic(draft, id);
            return Ok(());
        }
        self.rewrite_for_gemini(draft, id)
    }
}
