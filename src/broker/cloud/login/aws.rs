//! AWS's credentials, from where its SDKs look, and Signature Version 4.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileSet};
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_types::os_shim_internal::{Env, Fs};
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::header::{AUTHORIZATION, HeaderValue};
use tokio::time::Instant;

use super::aws_http;
use super::renewal::{Issued, Issuer, Renewed};
use crate::broker::cloud::parts::{first_set, host_label, not_set_up};
use crate::broker::endpoint::Signer;
use crate::broker::request::Prepared;
use crate::error::{Code, Error, Result, causes};
use crate::net::mask::Mask;
use crate::state::variable;

/// A profile with none of these has only settings.
const CREDENTIAL_KEYS: [&str; 6] = [
    "aws_access_key_id",
    "credential_process",
    "login_session",
    "role_arn",
    "sso_session",
    "sso_start_url",
];
/// The second is boto3's, and the command's.
const PROFILE_VARIABLES: [&str; 2] = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"];
const CONTAINER_VARIABLES: [&str; 2] = [
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
];

pub struct Aws {
    source: Source,
    region: String,
}

/// In the order in which AWS's SDKs try them.
enum Source {
    Variables,
    Profile(String),
    WebIdentity,
    Container(&'static str),
    Machine,
}

pub struct SigV4 {
    pub login: Arc<Renewed<Aws>>,
    pub service: &'static str,
}

/// `~/.aws/config` and `~/.aws/credentials`, or the files that the variables name.
fn profiles() -> Result<ProfileSet> {
    // It only reads files, and never waits.
    let (files, variables, usual) = (Fs::real(), Env::real(), Default::default());
    let selected = first_set(&PROFILE_VARIABLES).map(|(_, name)| name.into());
    let loading = aws_config::profile::load(&files, &variables, &usual, selected);
    futures::executor::block_on(loading).map_err(|error| {
        let cause = format!("AWS's settings can't be read: {}", causes(&error));
        not_set_up(
            &cause,
            "write each setting as `key = value` at the start of a line, in UTF-8 with no byte-order mark",
        )
    })
}

pub fn region() -> Result<String> {
    if let Some((source, region)) = first_set(&["AWS_REGION", "AWS_DEFAULT_REGION"]) {
        return host_label(source, &region);
    }
    let profiles = profiles()?;
    check_profile_exists(&profiles)?;
    match profiles.get("region") {
        Some(region) => host_label("the AWS profile's region", region),
        None => Err(not_set_up(
            "bedrock has no region",
            "set AWS_REGION, or give your AWS profile a `region`",
        )),
    }
}

fn check_profile_exists(profiles: &ProfileSet) -> Result<()> {
    let name = profiles.selected_profile();
    if name == "default" || profiles.get_profile(name).is_some() {
        return Ok(());
    }
    let cause = format!("AWS_PROFILE names `{name}`, and there is no such profile");
    Err(not_set_up(
        &cause,
        &crate::text::suggest(name, profiles.profiles()),
    ))
}

/// AWS's own command keeps what it got with a browser, or with a code from a device.
fn check_needs_nobody(profiles: &ProfileSet) -> Result<()> {
    let name = profiles.selected_profile();
    let has = |key| profiles.get(key).is_some();
    if has("login_session") || (has("role_arn") && has("mfa_serial")) {
        return Err(not_set_up(
            &format!("only AWS's own command can sign in with the profile `{name}`"),
            &format!(
                "use a profile with `credential_process = aws configure export-credentials --profile {name}`"
            ),
        ));
    }
    Ok(())
}

impl Aws {
    pub fn find(region: &str, machine_identity: bool) -> Result<Self> {
        let found = |source| {
            let region = region.into();
            Ok(Self { source, region })
        };
        if variable("AWS_ACCESS_KEY_ID").is_some() {
            return found(Source::Variables);
        }
        let profiles = profiles()?;
        check_profile_exists(&profiles)?;
        if CREDENTIAL_KEYS
            .iter()
            .any(|key| profiles.get(key).is_some())
        {
            check_needs_nobody(&profiles)?;
            return found(Source::Profile(profiles.selected_profile().into()));
        }
        if variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some() {
            return found(Source::WebIdentity);
        }
        if let Some((name, _)) = first_set(&CONTAINER_VARIABLES) {
            return found(Source::Container(name));
        }
        if machine_identity {
            return found(Source::Machine);
        }
        Err(Error::new(Code::KeyMissing, "there are no credentials for bedrock").fix(
            "set AWS_PROFILE, AWS_ACCESS_KEY_ID or AWS_BEARER_TOKEN_BEDROCK; for this machine's own role, \
             run `agentnode config set llm.providers.bedrock.machine_identity true`",
        ))
    }

    /// A new one reads the files again, which another program may have rewritten meanwhile.
    fn provider(&self) -> Box<dyn ProvideCredentials> {
        let config = ProviderConfig::without_region()
            .with_region(Some(Region::new(self.region.clone())))
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_http_client(aws_http::client());
        match &self.source {
            Source::Variables => Box::new(EnvironmentVariableCredentialsProvider::new()),
            Source::Profile(name) => Box::new(
                ProfileFileCredentialsProvider::builder()
                    .configure(&config)
                    .profile_name(name)
                    .build(),
            ),
            Source::WebIdentity => Box::new(
                WebIdentityTokenCredentialsProvider::builder()
                    .configure(&config)
                    .build(),
            ),
            Source::Container(_) => {
                Box::new(EcsCredentialsProvider::builder().configure(&config).build())
            }
            Source::Machine => Box::new(
                ImdsCredentialsProvider::builder()
                    .configure(&config)
                    .build(),
            ),
        }
    }
}

impl Issuer for Aws {
    type Credential = Credentials;

    fn source(&self) -> String {
        match &self.source {
            Source::Variables => "AWS_ACCESS_KEY_ID".into(),
            Source::Profile(name) => format!("the AWS profile `{name}`"),
            Source::WebIdentity => "AWS_WEB_IDENTITY_TOKEN_FILE".into(),
            Source::Container(variable) => (*variable).into(),
            Source::Machine => "this machine's role".into(),
        }
    }

    fn fix(&self) -> String {
        match &self.source {
            Source::Variables => "set AWS_SECRET_ACCESS_KEY too".into(),
            Source::Profile(_) => {
                "see whether `aws sts get-caller-identity` works; with single sign-on, run `aws sso login`".into()
            }
            _ => "see whether `aws sts get-caller-identity` works here".into(),
        }
    }

    async fn issue(&self) -> Result<Issued<Credentials>, String> {
        let provider = self.provider();
        let provided = provider.provide_credentials().await;
        let credential = provided.map_err(|error| causes(&error))?;
        let left = |end: SystemTime| end.duration_since(SystemTime::now());
        Ok(Issued {
            life: credential
                .expiry()
                .map(|end| left(end).unwrap_or(Duration::ZERO)),
            credential,
        })
    }
}

impl Signer for SigV4 {
    fn sign<'a>(
        &'a self,
        request: &'a mut Prepared,
        rejected: Option<Instant>,
    ) -> BoxFuture<'a, Result<Mask>> {
        async move {
            let credentials = self.login.current(rejected).await?;
            self.add_signature(request, &credentials).map_err(|cause| {
                let cause = format!("cannot sign a request for bedrock: {cause}");
                Error::new(Code::KeyMissing, cause).fix(self.login.issuer.fix())
            })
        }
        .boxed()
    }
}

impl SigV4 {
    fn add_signature(
        &self,
        request: &mut Prepared,
        credentials: &Credentials,
    ) -> Result<Mask, Box<dyn std::error::Error>> {
        request.headers.remove(AUTHORIZATION);
        let identity = credentials.clone().into();
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.login.issuer.region)
            .name(self.service)
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        // A proxy may change `accept-encoding`, and a header that isn't text can't be signed.
        let headers = request.headers.iter();
        let headers = headers
            .filter(|(name, _)| *name != "accept-encoding")
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let body = SignableBody::Bytes(&request.body);
        let signable =
            SignableRequest::new(request.method.as_str(), request.url.as_str(), headers, body)?;
        let (instructions, signature) = sign(signable, &params.into())?.into_parts();
        for header in instructions.into_parts().0 {
            let mut value = HeaderValue::try_from(header.value())?;
            value.set_sensitive(true);
            request.headers.insert(header.name(), value);
        }
        // AWS quotes the request that it expected, token and all, when a signature is wrong.
        let secrets = [
            credentials.access_key_id(),
            credentials.secret_access_key(),
            &signature,
        ];
        Ok(Mask::new(
            secrets.into_iter().chain(credentials.session_token()),
        ))
    }
}
