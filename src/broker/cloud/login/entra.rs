//! Microsoft Entra's tokens, from where Azure's SDKs look.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use hyper::header::CONTENT_TYPE;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::Url;

use super::renewal::{Bearer, Issued, Issuer};
use crate::broker::cloud::parts::{check_id, not_set_up};
use crate::broker::value::{number, text};
use crate::error::{Code, Error, Result, causes};
use crate::net::{self, mask::Mask};
use crate::state::{files, secret_variable, variable};

const RESOURCE: &str = "https://cognitiveservices.azure.com";
const AUTHORITY: &str = "https://login.microsoftonline.com";
const METADATA_SERVICE: &str = "http://169.254.169.254";
const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
/// For an answer that doesn't say.
const LEAST_LIFE: Duration = Duration::from_secs(240);

/// In the order in which Azure's SDKs try them.
pub enum Entra {
    Secret(Application, SecretString),
    /// Kubernetes' workload identity, and CI's. Another program keeps the file fresh.
    Federated(Application, PathBuf),
    Machine,
    CommandLine,
}

pub struct Application {
    token_url: Url,
    client_id: String,
}

impl Application {
    fn of_host(because: &str) -> Result<Self> {
        let (Some(tenant), Some(client_id)) =
            (variable("AZURE_TENANT_ID"), variable("AZURE_CLIENT_ID"))
        else {
            let cause = format!("{because} is set, but not the application that it is for");
            return Err(
                Error::new(Code::KeyMissing, cause).fix("set AZURE_TENANT_ID and AZURE_CLIENT_ID")
            );
        };
        if check_id(&tenant, ".-").is_err() {
            return Err(not_set_up(
                "AZURE_TENANT_ID is not a plain id",
                "give the id alone",
            ));
        }
        let mut authority = variable("AZURE_AUTHORITY_HOST").unwrap_or(AUTHORITY.into());
        if !authority.contains("://") {
            authority.insert_str(0, "https://");
        }
        let url = format!(
            "{}/{tenant}/oauth2/v2.0/token",
            authority.trim_end_matches('/')
        );
        let token_url = net::credentials_may_go_to(&url).map_err(|cause| {
            not_set_up(
                &format!("AZURE_AUTHORITY_HOST {cause}"),
                "correct it, or unset it",
            )
        })?;
        Ok(Self {
            token_url,
            client_id,
        })
    }

    async fn ask(&self, proof: &[(&str, &str)]) -> Result<Value, String> {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .append_pair("client_id", &self.client_id)
            .append_pair("scope", &format!("{RESOURCE}/.default"))
            .extend_pairs(proof)
            .finish();
        let request = client_for(&self.token_url)?
            .post(self.token_url.clone())
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(form);
        let mask = Mask::new(proof.iter().map(|(_, value)| *value));
        answer_to(request).await.map_err(|cause| mask.text(&cause))
    }
}

impl Entra {
    pub fn find(machine_identity: bool) -> Result<Self> {
        if let Some(secret) = secret_variable("AZURE_CLIENT_SECRET") {
            return Ok(Self::Secret(
                Application::of_host("AZURE_CLIENT_SECRET")?,
                secret,
            ));
        }
        if let Some(path) = variable("AZURE_FEDERATED_TOKEN_FILE") {
            let application = Application::of_host("AZURE_FEDERATED_TOKEN_FILE")?;
            return Ok(Self::Federated(application, path.into()));
        }
        if machine_identity {
            return Ok(Self::Machine);
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        if std::env::split_paths(&path).any(|dir| dir.join("az").is_file()) {
            return Ok(Self::CommandLine);
        }
        Err(Error::new(Code::KeyMissing, "there are no credentials for azure").fix(
            "set AZURE_OPENAI_API_KEY, or for Anthropic's models ANTHROPIC_FOUNDRY_API_KEY; or run `az login`, \
             or set AZURE_CLIENT_SECRET; for this machine's own identity, \
             run `agentnode config set llm.providers.azure.machine_identity true`",
        ))
    }
}

impl Issuer for Entra {
    type Credential = Bearer;

    fn source(&self) -> String {
        match self {
            Self::Secret(..) => "AZURE_CLIENT_SECRET",
            Self::Federated(..) => "AZURE_FEDERATED_TOKEN_FILE",
            Self::Machine => "this machine's managed identity",
            Self::CommandLine => "the `az` command",
        }
        .into()
    }

    fn fix(&self) -> String {
        match self {
            Self::Secret(..) | Self::Federated(..) => {
                "check it, AZURE_TENANT_ID and AZURE_CLIENT_ID"
            }
            Self::Machine => {
                "give the machine an identity, and name it in AZURE_CLIENT_ID if it has several"
            }
            Self::CommandLine => "run `az login`",
        }
        .into()
    }

    async fn issue(&self) -> Result<Issued<Bearer>, String> {
        let answer = match self {
            Self::Secret(application, secret) => {
                application
                    .ask(&[("client_secret", secret.expose_secret())])
                    .await?
            }
            Self::Federated(application, path) => {
                let assertion = files::read_text(path).map_err(|error| error.message)?;
                let assertion = assertion.ok_or("the file does not exist")?;
                let proof = [
                    ("client_assertion_type", ASSERTION_TYPE),
                    ("client_assertion", assertion.trim()),
                ];
                application.ask(&proof).await?
            }
            Self::Machine => ask_machine().await?,
            Self::CommandLine => ask_command_line().await?,
        };
        let token = answer["access_token"]
            .as_str()
            .or(answer["accessToken"].as_str());
        Ok(Issued {
            credential: Bearer {
                token: token.ok_or("its answer has no token")?.into(),
                headers: Default::default(),
            },
            life: Some(life_in(&answer)),
        })
    }
}

fn life_in(answer: &Value) -> Duration {
    // Metadata services write their numbers as strings.
    let seconds = |key: &str| text(&answer[key]).parse().unwrap_or(number(&answer[key]));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    match (seconds("expires_on"), seconds("expires_in")) {
        (0, 0) => LEAST_LIFE,
        (0, life) => Duration::from_secs(life),
        (end, _) => Duration::from_secs(end).saturating_sub(now),
    }
}

async fn ask_machine() -> Result<Value, String> {
    // App Service and Container Apps have a service of their own.
    let (url, version, header) = match (variable("IDENTITY_ENDPOINT"), variable("IDENTITY_HEADER"))
    {
        (Some(url), Some(secret)) => (url, "2019-08-01", ("x-identity-header", secret)),
        _ => {
            let host =
                variable("AZURE_POD_IDENTITY_AUTHORITY_HOST").unwrap_or(METADATA_SERVICE.into());
            let url = format!(
                "{}/metadata/identity/oauth2/token",
                host.trim_end_matches('/')
            );
            (url, "2018-02-01", ("metadata", "true".into()))
        }
    };
    let mut url = Url::parse(&url).map_err(|cause| format!("its address is not a URL: {cause}"))?;
    url.query_pairs_mut()
        .append_pair("api-version", version)
        .append_pair("resource", RESOURCE)
        .extend_pairs(variable("AZURE_CLIENT_ID").map(|id| ("client_id", id)));
    answer_to(client_for(&url)?.get(url).header(header.0, header.1)).await
}

async fn ask_command_line() -> Result<Value, String> {
    let output = tokio::process::Command::new("az")
        .args([
            "account",
            "get-access-token",
            "--output",
            "json",
            "--resource",
            RESOURCE,
        ])
        // Not the workspace, whose files a Python program could import.
        .current_dir("/")
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .map_err(|error| error.to_string())?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(said.trim().lines().next().unwrap_or("it failed").into());
    }
    serde_json::from_slice(&output.stdout).map_err(|_| "its answer is not JSON".into())
}

fn client_for(url: &Url) -> Result<reqwest::Client, String> {
    net::login_client(url).map_err(|error| error.message)
}

async fn answer_to(request: reqwest::RequestBuilder) -> Result<Value, String> {
    let unreachable = |error: reqwest::Error| causes(&error.without_url());
    let reply = request.send().await.map_err(unreachable)?;
    let status = reply.status();
    let answer: Value =
        serde_json::from_slice(&reply.bytes().await.map_err(unreachable)?).unwrap_or_default();
    if status.is_success() {
        return Ok(answer);
    }
    let words = text(&answer["error_description"]).lines().next();
    Err(format!(
        "it answered {}: {}",
        status.as_u16(),
        words.unwrap_or("no reason")
    ))
}
