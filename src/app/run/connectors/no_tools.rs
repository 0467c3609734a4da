//! Takes the place of `tools.rs` in a build without packages: a policy that shares one is refused.

use serde_json::Value;

use super::caller::{Caller, Remarks};
use crate::app::run::lineage::Lineage;
use crate::error::{Code, Error, Result};
use crate::policy::Policy;
use crate::state::State;

pub struct Tools;

pub struct ToolCalls<'a>(std::marker::PhantomData<&'a Tools>);

impl Tools {
    pub async fn find(_: &State, policy: &Policy) -> Result<Self> {
        if !policy.connectors.is_empty() {
            return Err(Error::built_without(Code::NotInstalled, "packages"));
        }
        Ok(Self)
    }

    pub async fn close(&self) {}

    pub fn described(&self) -> Vec<Value> {
        Vec::new()
    }

    pub fn note_exposure_to_all(&self, _: &Lineage) {}
}

impl<'a> ToolCalls<'a> {
    pub fn new(_: &'a Tools, _: &'a Caller<'a>, _: &Remarks) -> Self {
        Self(std::marker::PhantomData)
    }

    pub async fn carry_out(&mut self, _: &Value, _: &Value) -> Result<Value> {
        Err(Error::new(Code::NotInstalled, "there is no such tool"))
    }
}
