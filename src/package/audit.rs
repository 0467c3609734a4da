//! Writes a decision about a package to the audit log.

use super::gate::{Decision, Trust};
use crate::error::Result;
use crate::state::{State, audit};

/// Stands for the package in a record that is about none, or about all.
pub const NO_PACKAGE: &str = "-";

pub fn record(
    state: &State,
    event: &'static str,
    slug: &str,
    trust: Option<Trust>,
    decision: &Decision,
) -> Result<()> {
    let subject = audit::Subject::Package {
        slug,
        tool: None,
        trust,
        source: &decision.source,
        run: None,
    };
    let record = audit::Record {
        event,
        subject,
        action: decision.action,
        reason: decision.reason.clone(),
        details: (),
    };
    audit::append(state, &record)
}
