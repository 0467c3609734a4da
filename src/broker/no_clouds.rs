//! In the place of `cloud/`, in a build without that feature.

use super::endpoint::Endpoint;
use crate::error::{Code, Error, Result};
use crate::policy::{Dialect, Provider};
use crate::state::State;
use crate::state::credentials::Key;

pub enum Credentials<'a> {
    OfHost(#[expect(dead_code, reason = "only `cloud/` reads it")] &'a State),
    Given(#[expect(dead_code, reason = "only `cloud/` reads it")] Key),
}

pub fn endpoints(provider: &Provider, _: &Credentials<'_>) -> Vec<(Dialect, Result<Endpoint>)> {
    let missing = Error::built_without(Code::KeyMissing, "clouds");
    vec![(provider.dialect, Err(missing))]
}

pub fn urls(_: &Provider) -> Vec<String> {
    Vec::new()
}

pub fn model_ids(_: &Provider, _: Dialect) -> Option<fn(&str) -> String> {
    None
}
