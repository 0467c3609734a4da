//! What each cloud's file says of one of its dialects.

use super::login::Login;
use crate::broker::endpoint::Address;
use crate::broker::key::Scheme;
use crate::broker::request::Layout;
use crate::policy::Dialect;

/// Where a cloud takes one dialect, and how.
pub struct Place {
    pub dialect: Dialect,
    pub address: Address,
    pub layout: Box<dyn Layout>,
    /// The variables that may hold its key, if not all of the provider's.
    pub key_variables: Option<&'static [&'static str]>,
    pub key_scheme: Scheme,
    /// Says that the address is a gateway's, which wants none of the cloud's credentials.
    pub skip_variable: Option<&'static str>,
    /// For when there is no key.
    pub login: Login,
}
