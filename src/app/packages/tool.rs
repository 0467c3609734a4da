//! Calls a Python function of a package.

use super::conversation::converse;
use super::{Assessment, Call, Dispatcher, Outcome};
use crate::json::Json;
use crate::package::Installed;
use crate::package::metadata::Metadata;
use crate::package::names::module_and_function;
use crate::sandbox::background::Removal;
use crate::turn::{Contents, Grants, Request};
use crate::wire::message::{HOME, TREE};

/// For a tool that an agent or a client may call again at once.
const SPARES_FOR_A_SERIES: usize = 3;
pub const CALLER: (&str, &str) = ("call.py", include_str!("python/call.py"));

/// A turn that runs the first of our `scripts`.
pub fn python_request(grants: Grants, scripts: &[(&str, &str)]) -> Request {
    let in_home = |name: &str| format!(".agentnode/{name}");
    let home_files = scripts
        .iter()
        .map(|(name, source)| (in_home(name), source.as_bytes().to_vec()))
        .collect();
    let first = scripts
        .first()
        .map(|(name, _)| format!("{HOME}/{}", in_home(name)));
    let words = ["python3".into(), "-B".into()]
        .into_iter()
        .chain(first.map(Into::into))
        .collect();
    Request {
        words,
        contents: Contents {
            home_files,
            ..Contents::default()
        },
        ..Request::new(grants)
    }
}

/// Without `arguments` added, the function is only looked for.
pub fn job(root: &str, entrypoint: &str, tried_first: Option<&str>) -> Json {
    let (module, function) = module_and_function(entrypoint);
    let functions = tried_first
        .into_iter()
        .chain([function])
        .map(Json::from)
        .collect();
    Json::object([
        ("root", root.into()),
        ("module", module.into()),
        ("functions", Json::List(functions)),
    ])
}

pub fn job_for(
    root: &str,
    metadata: &Metadata,
    tool: Option<&str>,
    is_named: bool,
    input: &Json,
) -> Json {
    let mut job = match metadata
        .tools
        .iter()
        .find(|declared| Some(&*declared.name) == tool)
    {
        Some(tool) => job(root, &tool.entrypoint, None),
        None => job(
            root,
            &metadata.entrypoint,
            if is_named { tool } else { None },
        ),
    };
    job.set("arguments", input.clone());
    job
}

impl Dispatcher {
    pub(super) fn for_package(
        &self,
        mut request: Request,
        package: &Installed,
        call: &Call,
    ) -> Request {
        // Other turns have no changes to handle, which the user has been warned of.
        let policy = &request.grants.policy;
        if policy.workspace.is_some() && !policy.read_only {
            request.handling = call.handling.clone();
        }
        request.contents.tree = Some(package.tree.clone());
        let repeats = !call.callers.is_empty() || self.pool.is_some();
        request.removal = match self.removal {
            Removal::InBackground { spares } if repeats => Removal::InBackground {
                spares: spares * SPARES_FOR_A_SERIES,
            },
            removal => removal,
        };
        request.models.budget = self.shared_budget.clone();
        request
    }

    pub(super) async fn call_tool(&self, call: &Call, admitted: Assessment) -> Outcome {
        let Assessment {
            found,
            grants,
            tool,
            ..
        } = admitted;
        let job = job_for(
            TREE,
            &found.metadata,
            tool.as_deref(),
            call.tool.is_some(),
            &call.input,
        );
        let request = self.for_package(python_request(grants, &[CALLER]), &found.package, call);
        let recording = call.recording.clone();
        let (result, report) = converse(
            &self.runner,
            recording,
            request,
            &call.cancel,
            async |peer| peer.exchange(&job).await,
        )
        .await;
        self.person.turn_ended(&report);
        Outcome::new("sandbox", result)
    }
}
