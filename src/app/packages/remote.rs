//! An MCP server on the network, which the host calls over streamable HTTP. Its token stays here.
//!
//! It trusts the user's settings. All that the server says is hostile, and may echo the token.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use rmcp::RoleClient;
use rmcp::model::{
    CallToolRequestParams, ClientConfig, Implementation, PaginatedRequestParams, ProtocolVersion,
};
use rmcp::service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::Url;

use super::mcp::{MAX_DESCRIPTIONS, MAX_TOOLS, too_many_tools};
use crate::egress::mask_of;
use crate::error::{Code, Error, Result, causes};
use crate::net::{self, mask::Mask};
use crate::package::names::check_tool_name;
use crate::policy::network::{Host, Network, Request};
use crate::state::config::RemoteServer;
use crate::state::{State, credentials, variable};

const CONNECT_WITHIN: Duration = Duration::from_secs(60);
const CALL_WITHIN: Duration = Duration::from_secs(600);
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
const MAX_MESSAGE: usize = 16 << 20;
/// Some servers take their key in the URL. A shorter part of one is a word, such as `streamable-http`.
const SHORTEST_KEY_IN_URL: usize = 20;

/// A server's address and token, checked and not yet used.
pub struct Remote {
    pub name: String,
    pub is_trusted: bool,
    url: Url,
    token: Option<Token>,
    mask: Mask,
}

struct Token {
    variable: String,
    header: HeaderName,
    value: HeaderValue,
}

pub struct Connection {
    pub remote: Remote,
    /// As the server describes them.
    pub tools: Vec<Value>,
    service: RunningService<RoleClient, ClientConfig>,
}

impl Remote {
    /// This may wait for the keychain.
    pub fn load(state: &State, name: &str, server: &RemoteServer) -> Result<Self> {
        let url = net::credentials_may_go_to(server.url.trim()).map_err(|cause| {
            Error::new(
                Code::ConfigInvalid,
                format!("the address of {name} {cause}"),
            )
            .fix(format!("run `agentnode mcp add {name} https://HOST/PATH`"))
        })?;
        let in_url = url.path().split('/').map(String::from);
        let mut secrets: Vec<_> = in_url
            .chain(url.query_pairs().map(|(_, value)| value.into_owned()))
            .filter(|part| part.len() >= SHORTEST_KEY_IN_URL)
            .collect();
        let mut token = None;
        if let Some(variable) = &server.token_env {
            let secret = read_token(state, name, variable)?;
            token = Some(Token::new(variable, server.header.as_deref(), &secret)?);
            // The last word leaves out a scheme, such as `Basic`.
            secrets.extend(secret.expose_secret().rsplit(' ').next().map(String::from));
        }
        Ok(Self {
            name: name.into(),
            is_trusted: server.trusted,
            mask: mask_of(secrets.iter().map(String::as_str)),
            url,
            token,
        })
    }

    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    /// What it answers may then be private to the user.
    pub fn has_credentials(&self) -> bool {
        self.token.is_some() || self.mask.finds(self.url.as_str().as_bytes())
    }

    /// `passed` names the variables of `--env`.
    pub fn check_token_stays_out(&self, passed: &BTreeSet<String>) -> Result<()> {
        for name in passed {
            let is_its_own = self
                .token
                .as_ref()
                .is_some_and(|token| token.variable == *name);
            if is_its_own || variable(name).is_some_and(|value| self.mask.finds(value.as_bytes())) {
                return Err(Error::usage(
                    format!(
                        "`--env {name}` would put the token of {} into the container",
                        self.name
                    ),
                    "leave it out: the host adds the token to each call",
                ));
            }
        }
        Ok(())
    }

    pub fn check_against(&self, network: &Network) -> Result<()> {
        let host = if net::is_loopback(&self.url) {
            Host::localhost()
        } else {
            Host::parse(self.host())?
        };
        let port = self.url.port_or_known_default().unwrap_or_default();
        let request = Request::new("POST", self.url.path(), "");
        network
            .check_on_behalf(&host, port, &request)
            .map_err(|denial| {
                let cause = format!(
                    "the connector {} is at {host}:{port}, and {}",
                    self.name,
                    denial.explanation()
                );
                Error::new(Code::PolicyInvalid, cause)
                    .fix("leave the connector out, or change that")
            })
    }

    /// Speaks the newest version of MCP that the server has, and lists its tools.
    pub async fn connect(self) -> Result<Connection> {
        let connecting = async {
            let service = self.greet().await?;
            let tools = self.list_tools(&service).await?;
            Ok::<_, Error>((service, tools))
        };
        let Ok(connected) = tokio::time::timeout(CONNECT_WITHIN, connecting).await else {
            return Err(self.failure("it gave no answer in 60 s"));
        };
        let (service, tools) = connected?;
        Ok(Connection {
            remote: self,
            tools,
            service,
        })
    }

    async fn greet(&self) -> Result<RunningService<RoleClient, ClientConfig>> {
        let headers = self.token.iter();
        let headers = headers.map(|token| (token.header.clone(), token.value.clone()));
        let config = StreamableHttpClientTransportConfig::with_uri(self.url.as_str())
            .custom_headers(headers.collect())
            .max_sse_event_size(MAX_MESSAGE)
            .max_json_response_size(MAX_MESSAGE);
        let transport =
            StreamableHttpClientTransport::with_client(net::http_client(&self.url)?, config);
        // It offers no sampling, roots or elicitation, which would each be a way round the gate.
        let about = Implementation::new("agentnode", env!("CARGO_PKG_VERSION"));
        let lifecycle = ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::V_2026_07_28],
            legacy_version: Some(ProtocolVersion::V_2025_11_25),
        };
        let client = ClientConfig::new(Default::default(), about);
        let greeted = client.serve_with_lifecycle(transport, lifecycle).await;
        greeted.map_err(|error| self.not_greeted(error))
    }

    fn not_greeted(&self, error: ClientInitializeError) -> Error {
        let error = match error {
            ClientInitializeError::LegacyFallbackFailed { fallback, .. } => *fallback,
            other => other,
        };
        let words = match &error {
            ClientInitializeError::TransportError { error, .. } => causes(&*error.error),
            other => causes(other),
        };
        let is_turned_down = error.auth_challenge().is_some()
            || ["401 Unauthorized", "403 Forbidden"]
                .iter()
                .any(|status| words.contains(status));
        let name = &self.name;
        match &self.token {
            _ if !is_turned_down => self.failure(&words),
            Some(token) => {
                let cause = format!("{name} rejected the token from {}", token.variable);
                Error::new(Code::SecretMissing, cause).fix("correct it there")
            }
            None => Error::new(Code::SecretMissing, format!("{name} wants a token")).fix(format!(
                "run `agentnode mcp add {name} URL --token-env VARIABLE`"
            )),
        }
    }

    async fn list_tools(
        &self,
        service: &RunningService<RoleClient, ClientConfig>,
    ) -> Result<Vec<Value>> {
        let mut tools = Vec::new();
        let mut size = 0;
        let mut cursor = None;
        let mut cursors = HashSet::new();
        loop {
            let asking =
                service.list_tools(Some(PaginatedRequestParams::default().with_cursor(cursor)));
            let page = asking
                .await
                .map_err(|error| self.failure(&causes(&error)))?;
            for tool in &page.tools {
                let tool = self.masked(tool)?;
                size += tool.to_string().len();
                tools.push(tool);
            }
            if tools.len() > MAX_TOOLS || size > MAX_DESCRIPTIONS {
                return Err(self.failure(&too_many_tools().message));
            }
            // Some servers give the same cursor for ever.
            cursor = page.next_cursor.filter(|next| cursors.insert(next.clone()));
            if cursor.is_none() {
                break;
            }
        }
        let mut names = HashSet::new();
        tools.retain(|tool| {
            let name = tool["name"].as_str().unwrap_or_default();
            check_tool_name(name).is_ok() && names.insert(name.to_owned())
        });
        Ok(tools)
    }

    fn masked(&self, said: &impl serde::Serialize) -> Result<Value> {
        let text = self.mask.text(&json!(said).to_string());
        serde_json::from_str(&text).map_err(|_| self.failure("its answer holds its token"))
    }

    /// `words` may be the server's own, and may quote its URL.
    fn failure(&self, words: &str) -> Error {
        let words = self
            .mask
            .text(&words.replace(self.url.as_str(), self.host()));
        let cause = format!("the MCP server {} failed: {words:.1000}", self.name);
        Error::new(Code::ToolFailed, cause)
            .fix("check that it is up, and that it speaks streamable HTTP at that URL")
    }
}

impl Token {
    fn new(variable: &str, header: Option<&str>, secret: &SecretString) -> Result<Self> {
        let secret = secret.expose_secret();
        let (header, value) = match header {
            Some(header) => (HeaderName::try_from(header.trim()).ok(), secret.into()),
            None if secret.starts_with("Bearer ") => (Some(AUTHORIZATION), secret.into()),
            None => (Some(AUTHORIZATION), format!("Bearer {secret}")),
        };
        let Some(header) = header else {
            return Err(Error::usage(
                "that is not a header's name",
                "give the name alone, as in `X-Api-Key`",
            ));
        };
        let Ok(mut value) = HeaderValue::try_from(value) else {
            let cause = format!("the token in {variable} can't go in a header");
            return Err(Error::new(Code::SecretMissing, cause).fix("give it one line"));
        };
        value.set_sensitive(true);
        Ok(Self {
            variable: variable.into(),
            header,
            value,
        })
    }
}

fn read_token(state: &State, name: &str, variable: &str) -> Result<SecretString> {
    credentials::variable_or_stored(state, variable)?.ok_or_else(|| {
        let stored = variable.to_ascii_lowercase();
        Error::new(Code::SecretMissing, format!("there is no token for {name}")).fix(format!(
            "set {variable}, or run `agentnode auth set {stored}`"
        ))
    })
}

impl Connection {
    pub fn version(&self) -> String {
        let server = self.service.peer_info();
        server
            .map(|server| server.protocol_version.to_string())
            .unwrap_or_default()
    }

    /// Returns a `CallToolResult`.
    pub async fn call(&self, tool: &str, arguments: &Value) -> Result<Value> {
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        let params = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        match tokio::time::timeout(CALL_WITHIN, self.service.call_tool(params)).await {
            Ok(Ok(result)) => self.remote.masked(&result),
            Ok(Err(error)) => Err(self.remote.failure(&causes(&error))),
            Err(_) => Err(self.remote.failure("it gave no answer in 10 minutes")),
        }
    }

    /// Ends its session, if the server keeps one.
    pub async fn close(&mut self) {
        let _ = self.service.close_with_timeout(CLOSE_WITHIN).await;
    }
}

pub fn only_reads(tool: &Value) -> bool {
    tool["annotations"]["readOnlyHint"] == true
}
