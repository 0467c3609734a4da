//! Google's Application Default Credentials.

use std::path::PathBuf;
use std::time::Duration;

use google_cloud_auth::credentials::service_account::AccessSpecifier;
use google_cloud_auth::credentials::{
    AccessTokenCredentials, external_account, external_account_authorized_user, impersonated, mds,
    service_account, user_account,
};
use hyper::header::{HeaderMap, HeaderValue};
use serde_json::Value;

use super::renewal::{Bearer, Issued, Issuer};
use crate::broker::cloud::parts::not_set_up;
use crate::broker::value::text;
use crate::error::{Code, Error, Result, causes};
use crate::state::{files, variable};

const FILE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];
const SIGN_IN: &str = "run `gcloud auth application-default login`";
/// The library doesn't say when a token ends. A metadata service hands out ones with four minutes left.
const LEAST_LIFE: Duration = Duration::from_secs(240);

pub enum Google {
    File(PathBuf),
    Machine,
}

/// The one that the variable names, or else gcloud's, if that exists.
fn credentials_file() -> Option<PathBuf> {
    if let Some(named) = variable(FILE_VARIABLE) {
        return Some(named.into());
    }
    let gcloud = match variable("CLOUDSDK_CONFIG") {
        Some(dir) => dir.into(),
        None => std::env::home_dir()?.join(".config/gcloud"),
    };
    Some(gcloud.join("application_default_credentials.json")).filter(|path| path.exists())
}

fn read(path: &std::path::Path) -> Result<Value> {
    let invalid = |cause: &str| {
        let fix = format!("{SIGN_IN}, or point {FILE_VARIABLE} at a file of credentials");
        not_set_up(&format!("`{}` {cause}", path.display()), &fix)
    };
    let json = files::read_text(path)?.ok_or_else(|| invalid("does not exist"))?;
    // Read as loose JSON, the parser's words quote none of it.
    serde_json::from_str(&json).map_err(|cause| invalid(&format!("is not JSON: {cause}")))
}

/// The project that the credentials belong to, or are billed to.
pub fn project() -> Result<Option<String>> {
    let Some(path) = credentials_file() else {
        return Ok(None);
    };
    let file = read(&path)?;
    let project = file["project_id"]
        .as_str()
        .or(file["quota_project_id"].as_str());
    Ok(project.map(String::from))
}

impl Google {
    pub fn find(machine_identity: bool) -> Result<Self> {
        match credentials_file() {
            Some(path) => read(&path).map(|_| Self::File(path)),
            None if machine_identity => Ok(Self::Machine),
            None => Err(
                Error::new(Code::KeyMissing, "there are no credentials for vertex").fix(format!(
                    "{SIGN_IN}, or set {FILE_VARIABLE}; for this machine's own service account, \
                 run `agentnode config set llm.providers.vertex.machine_identity true`"
                )),
            ),
        }
    }
}

/// The library's own search would go on to the metadata service, so the file is given to it.
fn from_file(file: Value) -> Result<AccessTokenCredentials, String> {
    let built = match text(&file["type"]) {
        "authorized_user" => user_account::Builder::new(file).build_access_token_credentials(),
        "service_account" => service_account::Builder::new(file)
            .with_access_specifier(AccessSpecifier::from_scopes(SCOPES))
            .build_access_token_credentials(),
        "impersonated_service_account" => impersonated::Builder::new(file)
            .with_scopes(SCOPES)
            .build_access_token_credentials(),
        "external_account" => external_account::Builder::new(file)
            .with_scopes(SCOPES)
            .build_access_token_credentials(),
        "external_account_authorized_user" => {
            external_account_authorized_user::Builder::new(file).build_access_token_credentials()
        }
        _ => return Err("its `type` is not one of Google's".into()),
    };
    // The parser's words could quote a key.
    built.map_err(|error| causes(&error).split('"').next().unwrap_or_default().into())
}

/// The library wraps it in several sentences on whether to try again.
fn root_cause(error: &dyn std::error::Error) -> String {
    let words = causes(
        error
            .source()
            .and_then(|inner| inner.source())
            .unwrap_or(error),
    );
    words.replace(" and future attempts will not succeed", "")
}

impl Issuer for Google {
    type Credential = Bearer;

    fn source(&self) -> String {
        match self {
            Self::File(path) => format!("`{}`", path.display()),
            Self::Machine => "this machine's service account".into(),
        }
    }

    fn fix(&self) -> String {
        match self {
            Self::File(_) => format!("{SIGN_IN} again, or correct the file"),
            Self::Machine => "give the machine a service account that may use Vertex AI".into(),
        }
    }

    async fn issue(&self) -> Result<Issued<Bearer>, String> {
        let _ = crate::net::tls::provider().install_default();
        let mut billed = variable("GOOGLE_CLOUD_QUOTA_PROJECT");
        let credentials = match self {
            Self::File(path) => {
                let file = read(path).map_err(|error| error.message)?;
                billed = billed.or(file["quota_project_id"].as_str().map(String::from));
                from_file(file)?
            }
            Self::Machine => mds::Builder::default()
                .build_access_token_credentials()
                .map_err(|error| causes(&error))?,
        };
        let token = credentials.access_token().await;
        let token = token.map_err(|error| root_cause(&error))?.token.into();
        let mut headers = HeaderMap::new();
        if let Some(project) = billed {
            let project = HeaderValue::try_from(project);
            let project = project.map_err(|_| "its quota project is not a plain id")?;
            headers.insert("x-goog-user-project", project);
        }
        Ok(Issued {
            credential: Bearer { token, headers },
            life: Some(LEAST_LIFE),
        })
    }
}
