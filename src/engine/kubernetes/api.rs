//! Requests to the API server, as plain JSON, each with a time limit.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use hyper::header::{ACCEPT, CONTENT_TYPE};
use hyper::{Method, Request};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::WatchEvent;
use serde_json::Value;

use super::{APPLY_MANIFEST, items, text};
use crate::error::{Code, Error, Result, causes};
use crate::state::{State, config, variable};

pub const PODS: &str = "pods";
pub const CONFIG_MAPS: &str = "configmaps";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const NETWORK_POLICIES: &str = "networkpolicies";

pub const ANSWER_WITHIN: Duration = Duration::from_secs(20);
/// Logging in may start a program, so one client serves many turns.
const CLIENT_KEPT: Duration = Duration::from_secs(300);
const LOGIN_WITHIN: Duration = Duration::from_secs(120);
const PAGE: u32 = 500;

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    pub server: String,
    pub namespace: String,
}

pub enum Failure {
    Refused { status: u16, message: String },
    Unreachable(String),
}

/// How much of each object is wanted.
#[derive(Clone, Copy)]
pub enum Detail {
    Whole,
    Metadata,
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused {
                status: status.code,
                message: status.message,
            },
            other => Self::Unreachable(causes(&other)),
        }
    }
}

impl Failure {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self {
            Some(*status)
        } else {
            None
        }
    }

    /// Admission answers 403 too, in other words.
    pub fn is_for_lack_of_rights(&self) -> bool {
        matches!(self, Self::Refused { status: 403, message } if message.contains("\" cannot "))
    }
}

fn has_kubeconfig() -> bool {
    variable("KUBECONFIG").is_some()
        || std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

pub fn server_of(state: &State) -> Option<String> {
    if !has_kubeconfig() {
        return Some(kube::Config::incluster().ok()?.cluster_url.to_string());
    }
    let file = Kubeconfig::read().ok()?;
    let chosen = config::kubernetes(state)
        .ok()?
        .context
        .or(file.current_context)?;
    let context = file
        .contexts
        .into_iter()
        .find(|context| context.name == chosen)?
        .context?;
    file.clusters
        .into_iter()
        .find(|cluster| cluster.name == context.cluster)?
        .cluster?
        .server
}

pub async fn within<T>(
    limit: Duration,
    step: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    let late = |_| Failure::Unreachable(format!("it did not answer in {} s", limit.as_secs()));
    Ok(tokio::time::timeout(limit, step).await.map_err(late)??)
}

impl Api {
    pub async fn connect(context: Option<String>, namespace: Option<String>) -> Result<Self> {
        thread_local! {
            // A client belongs to its thread's runtime.
            static LAST: RefCell<Option<(Option<String>, Instant, Api)>> = const { RefCell::new(None) };
        }
        static ONE_LOGIN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _only_one = ONE_LOGIN.lock().await;
        let kept = LAST
            .with_borrow(Clone::clone)
            .filter(|(known, made, _)| *known == context && made.elapsed() < CLIENT_KEPT);
        let mut api = match kept {
            Some((.., api)) => api,
            None => {
                let api = Self::log_in(context.clone()).await?;
                LAST.set(Some((context, Instant::now(), api.clone())));
                api
            }
        };
        api.namespace = namespace.unwrap_or(api.namespace);
        let is_valid =
            |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
        if api.namespace.is_empty() || !api.namespace.chars().all(is_valid) {
            return Err(Error::usage(
                format!("`{}` is not a namespace's name", api.namespace),
                "use lower-case letters, digits and `-`",
            ));
        }
        Ok(api)
    }

    /// A kubeconfig that can't be used is never passed over for another cluster.
    async fn log_in(context: Option<String>) -> Result<Self> {
        let unusable = |cause: String| {
            Error::new(
                Code::EngineUnavailable,
                format!("there is no cluster to use: {cause}"),
            )
            .fix("check that `kubectl get pods` works here; KUBECONFIG names the file")
        };
        let mut config = if has_kubeconfig() {
            let options = KubeConfigOptions {
                context,
                ..Default::default()
            };
            // The parser's own error would quote the file, which holds credentials.
            kube::Config::from_kubeconfig(&options)
                .await
                .map_err(|cause| {
                    unusable(cause.to_string().lines().next().unwrap_or_default().into())
                })?
        } else {
            kube::Config::incluster()
                .map_err(|_| unusable("this is no pod, and there is no kubeconfig".into()))?
        };
        let server = config
            .cluster_url
            .to_string()
            .trim_end_matches('/')
            .to_owned();
        let namespace = config.default_namespace.clone();
        if server
            .parse::<url::Url>()
            .is_ok_and(|url| url.scheme() != "https" && !crate::net::is_loopback(&url))
        {
            return Err(Error::new(
                Code::EngineUnsupported,
                format!("the cluster at {server} is reached in plain text"),
            )
            .fix("give its https:// address in the kubeconfig"));
        }
        // A turn may be quiet for long, and each request has a limit of ours.
        config.read_timeout = None;
        config.write_timeout = None;
        // A login plug-in blocks its thread, which other turns need for their heartbeats.
        let login = tokio::time::timeout(
            LOGIN_WITHIN,
            tokio::task::spawn_blocking(|| kube::Client::try_from(config)),
        );
        let client = login
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| unusable("its login plug-in did not finish in 120 s".into()))?;
        Ok(Self {
            client: client.map_err(|cause| unusable(causes(&cause)))?,
            server,
            namespace,
        })
    }

    pub fn failed<'a>(&'a self, step: &'a str) -> impl Fn(Failure) -> Error + 'a {
        move |failure| match &failure {
            Failure::Unreachable(cause) => Error::new(
                Code::EngineUnavailable,
                format!("no cluster answers at {}: {cause}", self.server),
            )
            .fix("check that `kubectl get pods` works here"),
            Failure::Refused { status: 401, .. } => Error::new(
                Code::EngineUnavailable,
                format!(
                    "the cluster at {} doesn't accept your credentials",
                    self.server
                ),
            )
            .fix("log in to it again"),
            Failure::Refused { message, .. } if failure.is_for_lack_of_rights() => {
                Error::new(Code::EngineUnavailable, message)
                    .fix(format!("{APPLY_MANIFEST}, and bind its Role to you"))
            }
            Failure::Refused {
                status: 404,
                message,
            } if message.starts_with("namespaces ") => Error::new(
                Code::EngineUnavailable,
                format!("the cluster has no namespace `{}`", self.namespace),
            )
            .fix("create it, or name another: `--engine kubernetes:NAMESPACE`"),
            Failure::Refused {
                status: 400 | 403 | 422,
                message,
            } => Error::new(
                Code::EngineUnsupported,
                format!("the cluster refused to {step}: {message}"),
            )
            .fix("change what it names, in the turn's policy or in the namespace"),
            Failure::Refused { message, .. } => Error::new(
                Code::EngineFailed,
                format!("the cluster failed to {step}: {message}"),
            )
            .fix("run `agentnode sandbox doctor`"),
        }
    }

    fn path(&self, kind: &str) -> String {
        let group = if kind == NETWORK_POLICIES {
            "apis/networking.k8s.io"
        } else {
            "api"
        };
        format!("/{group}/v1/namespaces/{}/{kind}", self.namespace)
    }

    fn request(
        method: Method,
        path: &str,
        accept: &str,
        body: Option<&Value>,
    ) -> kube::Result<Request<Vec<u8>>> {
        let kind = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, kind)
            .header(ACCEPT, accept);
        request
            .body(body.map(Value::to_string).unwrap_or_default().into())
            .map_err(kube::Error::HttpError)
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, Failure> {
        within(
            ANSWER_WITHIN,
            self.client
                .request(Self::request(method, path, "application/json", body)?),
        )
        .await
    }

    async fn read(&self, path: &str, detail: Detail, shape: &str) -> Result<Value, Failure> {
        let accept = match detail {
            Detail::Whole => "application/json".into(),
            Detail::Metadata => {
                format!("application/json;as={shape};g=meta.k8s.io;v=v1,application/json")
            }
        };
        within(
            ANSWER_WITHIN,
            self.client
                .request(Self::request(Method::GET, path, &accept, None)?),
        )
        .await
    }

    /// `None` if there is none.
    pub async fn get(&self, kind: &str, name: &str, detail: Detail) -> Result<Option<Value>> {
        match self
            .read(
                &format!("{}/{name}", self.path(kind)),
                detail,
                "PartialObjectMetadata",
            )
            .await
        {
            Err(failure) if failure.status() == Some(404) => Ok(None),
            answer => answer
                .map(Some)
                .map_err(self.failed(&format!("read {kind}"))),
        }
    }

    pub async fn list(&self, kind: &str, selector: &str, detail: Detail) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        let mut next = String::new();
        loop {
            let query = query(&[
                ("labelSelector", selector),
                ("limit", &PAGE.to_string()),
                ("continue", &next),
            ]);
            let page = self
                .read(
                    &format!("{}?{query}", self.path(kind)),
                    detail,
                    "PartialObjectMetadataList",
                )
                .await;
            let page = page.map_err(self.failed(&format!("list {kind}")))?;
            all.extend_from_slice(items(&page["items"]));
            next = text(&page["metadata"]["continue"]).into();
            if next.is_empty() {
                return Ok(all);
            }
        }
    }

    /// `None` if one of that name exists.
    pub async fn create(&self, kind: &str, object: &Value) -> Result<Option<Value>, Failure> {
        match self
            .send(Method::POST, &self.path(kind), Some(object))
            .await
        {
            // Two writers to one quota conflict too.
            Err(Failure::Refused {
                status: 409,
                message,
            }) if message.contains("already exists") => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub async fn patch(&self, kind: &str, name: &str, change: &Value) -> Result<Value, Failure> {
        self.send(
            Method::PATCH,
            &format!("{}/{name}", self.path(kind)),
            Some(change),
        )
        .await
    }

    /// At once, since a pod on a node that is lost would otherwise stay for ever.
    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        match self
            .send(
                Method::DELETE,
                &format!("{}/{name}?gracePeriodSeconds=0", self.path(kind)),
                None,
            )
            .await
        {
            Err(failure) if failure.status() == Some(404) => Ok(()),
            answer => answer
                .map(drop)
                .map_err(self.failed(&format!("delete {kind}"))),
        }
    }

    /// A pod's later states. It ends with the pod, or when the server ends the watch.
    pub async fn changes_of(&self, pod: &Value) -> Result<BoxStream<'static, Value>, Failure> {
        let selector = format!("metadata.name={}", text(&pod["metadata"]["name"]));
        let since = text(&pod["metadata"]["resourceVersion"]);
        let query = query(&[
            ("watch", "true"),
            ("fieldSelector", &selector),
            ("resourceVersion", since),
        ]);
        let request = Self::request(
            Method::GET,
            &format!("{}?{query}", self.path(PODS)),
            "application/json",
            None,
        )?;
        let events = within(ANSWER_WITHIN, self.client.request_events::<Value>(request)).await?;

        Ok(Box::pin(events.scan((), |(), event| {
            std::future::ready(match event {
                Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => Some(pod),
                _ => None,
            })
        })))
    }

    pub async fn exec(
        &self,
        pod: &str,
        container: &str,
        command: &[&str],
    ) -> Result<kube::client::Connection, Failure> {
        let fixed = [
            ("container", container),
            ("stdin", "true"),
            ("stdout", "true"),
            ("stderr", "true"),
        ];
        let pairs: Vec<_> = fixed
            .into_iter()
            .chain(command.iter().map(|word| ("command", *word)))
            .collect();
        let path = format!("{}/{pod}/exec?{}", self.path(PODS), query(&pairs));
        within(
            ANSWER_WITHIN,
            self.client
                .connect(Self::request(Method::GET, &path, "*/*", None)?),
        )
        .await
    }
}

fn query(pairs: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish()
}
