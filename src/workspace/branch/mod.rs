//! Makes branches of a turn's commits and changes.
//!
//! A branch has the agent's history, in the user's name. It has only what `diff` showed, and none
//! of the user's uncommitted lines. All that comes from the turn is hostile. Start reading at
//! [`Branches::prepare`], then `plan.rs` for the commits and `versions.rs` for each file.

mod authorship;
mod blobs;
mod checks;
mod filters;
mod import;
mod line_endings;
mod moved_lines;
mod names;
mod plan;
mod refusals;
mod sent;
mod target;
mod versions;
mod work;

use std::io;
use std::path::Path;

use super::moved_ref::MovedRef;
use super::path::RelPath;
use super::repository::{Origin, Repository};
use super::review::{Review, some_names};
use crate::error::{Code, Error, Result};
use crate::state::files;
use authorship::Authorship;
use import::Import;
use names::Names;
use plan::{Plan, Tip};
use refusals::Refusals;
use target::Target;
use work::Work;

pub struct BranchRequest<'a> {
    /// `None` for the agent's other branches alone.
    pub name: Option<&'a str>,
    pub is_squashed: bool,
    pub message: Option<&'a str>,
    pub allows_sensitive: bool,
    pub batch: Option<&'a BatchResult>,
}

/// For a result that was named by its patch.
pub struct BatchResult {
    /// The same for all the results of one batch, which may go on one branch.
    pub batch: String,
    pub agent: Option<String>,
}

/// Their commits are in the user's repository, and no ref has moved yet.
pub struct Branches {
    /// The named one comes first.
    pub refs: Vec<MovedRef>,
    pub(super) log_message: String,
    /// How many new commits the named branch gets.
    pub commits: usize,
    pub is_new: bool,
    /// Whether it lacks the commit that the turn started on.
    pub is_rewritten: bool,
    /// The agent's other branches: the name that it gave each, and the name that each gets.
    others: Vec<(String, String)>,
    /// The paths that were left out of the commits.
    unreviewed: Vec<String>,
    /// The files of which the commits hold versions that `diff` didn't show.
    with_unseen_versions: Vec<String>,
    /// Whether there was no commit for the user's message.
    pub is_message_unused: bool,
    /// Whether the turn started in the middle of a merge or a rebase of the user's.
    pub has_operation: bool,
}

/// One branch, before its commits have ids.
struct Planned {
    name: String,
    from: Option<String>,
    tip: Tip,
}

struct Preparer<'a> {
    request: &'a BranchRequest<'a>,
    work: &'a Work<'a>,
    names: Names<'a>,
    refuse: Refusals<'a>,
}

impl Branches {
    pub fn prepare(
        review: &Review<'_>,
        request: &BranchRequest<'_>,
        scratch: &Path,
    ) -> Result<Self> {
        let pending = review.pending;
        let root = pending.directory();
        let refuse = Refusals {
            review,
            name: request.name,
            is_squashed: request.is_squashed,
        };
        let failed = |error| refuse.failure(error);
        files::create_private_dir(scratch).map_err(failed)?;
        let repository = Repository::around(root).map_err(failed)?;
        let Some(repository) =
            repository.filter(|_| pending.is_patch() || pending.origin().is_some())
        else {
            let cause = format!("`{}` is not in a git repository", root.display());
            return Err(Error::new(Code::ApplyFailed, cause).fix("leave `--branch` out"));
        };
        let origin = match pending.origin() {
            Some(origin) => origin.clone(),
            None => Origin::now(&repository).map_err(failed)?,
        };
        let work = match (request.batch, pending.session_id()) {
            (Some(result), _) => format!("batch {}", result.batch),
            (None, Some(session)) => format!("session {session}"),
            (None, None) => format!("turn {}", pending.turn),
        };
        let names = Names {
            repository: &repository,
            origin: &origin,
            work: &work,
        };
        let mut target = None;
        if let Some(name) = request.name {
            target = Some(Target::of(name, &names)?);
            refuse.inner_repositories()?;
        }
        review.check(&review.chosen)?;
        let mut work = Work::of(review, &repository, origin.clone(), scratch).map_err(failed)?;
        if target.is_none() {
            work.behind_head.clear();
        }
        Preparer {
            request,
            work: &work,
            names,
            refuse,
        }
        .prepare(target)
    }

    pub fn other_names(&self) -> Vec<String> {
        self.others.iter().map(|(_, name)| name.clone()).collect()
    }

    /// What to tell the user, but for what became of the branch that they named.
    pub fn notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        if !self.unreviewed.is_empty() {
            let names = some_names(&self.unreviewed);
            notices.push(format!(
                "left out of the commits, as no change to them is pending: {names}"
            ));
        }
        if let (false, Some(first)) = (self.with_unseen_versions.is_empty(), self.refs.first()) {
            let names = some_names(&self.with_unseen_versions);
            notices.push(format!(
                "the agent's commits hold versions that `diff` didn't show, which `git log -p {}` does: {names}",
                first.branch()
            ));
        }
        for (agents, name) in &self.others {
            let is_new = self
                .refs
                .iter()
                .any(|moved| moved.branch() == name && moved.from.is_none());
            notices.push(if !is_new {
                format!("updated the branch {name}, as the agent did")
            } else if agents == name {
                format!("made the branch {name}, as the agent did")
            } else {
                format!("made the branch {name}, which the agent called {agents}")
            });
        }
        notices
    }
}

impl<'a> Preparer<'a> {
    fn prepare(&self, target: Option<Target>) -> Result<Branches> {
        let Self { request, work, .. } = *self;
        let failed = |error| self.refuse.failure(error);
        if !request.allows_sensitive {
            work.review.refuse_in_doubt()?;
            self.refuse.sensitive(&work.review.sensitive_paths())?;
        }
        let mut branches = Vec::new();
        let plan = match &target {
            Some(target) => {
                let (plan, named) = self.plan_named(target)?;
                branches.push(named);
                plan
            }
            None => {
                let plan = self.plan_on_base_or_head(|_| Ok(())).map_err(failed)?.0;
                self.refuse.decrypted(&plan)?;
                self.refuse.entangled(&plan, None)?;
                plan
            }
        };
        let others = self.plan_others(&plan, &mut branches).map_err(failed)?;

        let places = plan.behind(branches.iter().map(|branch| &branch.tip));
        if !request.allows_sensitive {
            let sensitive = checks::sensitive(work, &plan, &places).map_err(failed)?;
            self.refuse.sensitive(&Vec::from_iter(sensitive))?;
        }
        let unseen = checks::with_unseen_versions(work, &plan, &places).map_err(failed)?;
        let agent = request.batch.and_then(|result| result.agent.as_deref());
        let authorship =
            Authorship::of(work, agent.or(work.review.pending.agent()), request.message)
                .map_err(failed)?;
        let ids = Import {
            work,
            plan: &plan,
            authorship: &authorship,
            places: &places,
        }
        .run()
        .map_err(failed)?;

        let named = plan.behind(
            branches
                .iter()
                .take(target.iter().len())
                .map(|branch| &branch.tip),
        );
        let is_rewritten = target.is_some() && !plan.keeps_history(&branches[0].tip);
        let is_agents = |place: &usize| matches!(plan.commits[*place].kind, plan::Kind::Agents(_));
        let refs = branches.into_iter().map(|branch| MovedRef {
            reference: format!("refs/heads/{}", branch.name),
            from: branch.from,
            has_index: target
                .as_ref()
                .is_some_and(|target| target.is_checked_out && target.name == branch.name),
            to: match branch.tip {
                Tip::Users(id) => id,
                Tip::New(place) => ids[&place].clone(),
            },
        });
        let is_pending = |path: &&RelPath| {
            work.review
                .chosen
                .binary_search_by(|change| change.path.cmp(path))
                .is_ok()
        };
        let left_out = plan
            .versions
            .left_out
            .iter()
            .filter(|path| !is_pending(path));
        Ok(Branches {
            refs: refs.collect(),
            log_message: self.names.log_message(),
            commits: named.len(),
            is_new: target.is_some_and(|target| target.tip.is_none()),
            is_rewritten,
            others,
            unreviewed: left_out.map(ToString::to_string).collect(),
            with_unseen_versions: unseen.into_iter().collect(),
            is_message_unused: request.message.is_some() && named.iter().all(is_agents),
            has_operation: work.origin.has_operation,
        })
    }

    /// The branch that the user named, which gets all that the copy ended with.
    fn plan_named(&self, target: &Target) -> Result<(Plan<'a>, Planned)> {
        let work = self.work;
        let failed = |error| self.refuse.failure(error);
        self.refuse.unfinished(work)?;
        let (mut plan, mut tip) = if target.tip.is_some() {
            let onto = target.onto(work)?;
            let mut plan = Plan::new(work, onto.as_deref()).map_err(failed)?;
            let tip = plan.add_uncommitted().map_err(failed)?;
            (plan, tip)
        } else {
            self.plan_on_base_or_head(Plan::add_uncommitted)
                .map_err(failed)?
        };
        self.refuse.decrypted(&plan)?;
        self.refuse.entangled(&plan, Some(target))?;
        if self.request.is_squashed {
            tip = plan.add_squashed(tip.as_ref()).map_err(failed)?;
        }

        let others = work.review.pending.other_branches();
        let is_empty = tip == plan.onto;
        if is_empty && let Some(id) = others.get(&target.name) {
            tip = plan.tip_for(id);
        }
        match tip {
            Some(tip) if !is_empty || !others.is_empty() => Ok((
                plan,
                Planned {
                    name: target.name.clone(),
                    from: target.tip.clone(),
                    tip,
                },
            )),
            _ => {
                let cause = "no branch was made: git would commit nothing of these changes, as when only line endings differ, or the branch has them already";
                let typed = work.review.pending.as_typed();
                Err(Error::new(Code::ApplyFailed, cause).fix(format!(
                    "they are still pending; `agentnode apply {typed}` writes them"
                )))
            }
        }
    }

    /// On the commit that the turn started on; or on the user's HEAD, which may have since got the
    /// work that the changes rest on.
    fn plan_on_base_or_head<T>(
        &self,
        finish: impl Fn(&mut Plan<'a>) -> io::Result<T>,
    ) -> io::Result<(Plan<'a>, T)> {
        let work = self.work;
        let mut plan = Plan::new(work, work.origin.base.as_deref())?;
        let mut finished = finish(&mut plan)?;
        if !plan.entangled.is_empty() && !work.is_rewritten {
            plan = Plan::new(work, work.repository.head()?.as_deref())?;
            finished = finish(&mut plan)?;
        }
        Ok((plan, finished))
    }

    /// Adds the agent's other branches. Returns the name that it gave each, and the one that each gets.
    fn plan_others(
        &self,
        plan: &Plan<'_>,
        branches: &mut Vec<Planned>,
    ) -> io::Result<Vec<(String, String)>> {
        let pending = self.work.review.pending;
        let mut names = Vec::new();
        for (number, (agents, id)) in pending.other_branches().iter().enumerate() {
            let Some(tip) = plan.tip_for(id) else {
                continue;
            };
            if branches
                .iter()
                .any(|branch| branch.name == *agents && branch.tip == tip)
            {
                continue;
            }
            let taken: Vec<_> = branches.iter().map(|branch| branch.name.as_str()).collect();
            let mut from = None;
            let mut name = agents.clone();
            if !taken.contains(&agents.as_str()) && self.is_own_and_unmoved(agents)? {
                from = self.work.origin.branches.get(agents).cloned();
            } else if !self.names.is_free(agents, &taken)? {
                name = format!("agentnode/{}/{agents}", pending.turn);
                if !self.names.is_valid(&name)? {
                    name = format!("agentnode/{}/{number}", pending.turn);
                }
            }
            names.push((agents.clone(), name.clone()));
            branches.push(Planned { name, from, tip });
        }
        Ok(names)
    }

    /// Whether an earlier turn of this work made the branch, and the user has left it alone.
    fn is_own_and_unmoved(&self, name: &str) -> io::Result<bool> {
        let Some(as_sent) = self.work.origin.branches.get(name) else {
            return Ok(false);
        };
        Ok(self.work.repository.tip_of(name)?.as_ref() == Some(as_sent)
            && self.names.may_add_to(name)?
            && !self.names.is_checked_out(name)?)
    }
}
