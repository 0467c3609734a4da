//! Keeps a credential that runs out, and gets the next one in time.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::broker::endpoint::Signer;
use crate::broker::request::Prepared;
use crate::error::{Code, Error, Result};
use crate::net::mask::Mask;

/// A credential is renewed this long before its end, or at half its life if that is later.
const MARGIN: Duration = Duration::from_secs(300);
/// A helper may wait for a person to touch a key.
const ISSUE_WITHIN: Duration = Duration::from_secs(120);
/// After a renewal that didn't help, the issuer is left alone for this long.
const REST: Duration = Duration::from_secs(5);

/// Where credentials come from.
pub trait Issuer: Send + Sync + 'static {
    type Credential: Clone + Send + Sync;

    /// For the user, such as "the AWS profile `work`".
    fn source(&self) -> String;

    /// What the user can do when no credential can be had.
    fn fix(&self) -> String;

    /// The error is the cause, and holds no credential.
    fn issue(&self) -> impl Future<Output = Result<Issued<Self::Credential>, String>> + Send;
}

pub struct Issued<C> {
    pub credential: C,
    /// `None` if it lasts.
    pub life: Option<Duration>,
}

pub struct Renewed<I: Issuer> {
    pub issuer: I,
    held: Mutex<Option<Held<I::Credential>>>,
}

struct Held<C> {
    credential: C,
    issued: Instant,
    /// By the wall clock, which goes on while a laptop sleeps.
    renew_at: Option<SystemTime>,
    ends: Option<SystemTime>,
    rest_until: Instant,
}

impl<C> Held<C> {
    fn new(Issued { credential, life }: Issued<C>, rest: Duration) -> Self {
        let from_now = |time| SystemTime::now().checked_add(time);
        Self {
            credential,
            issued: Instant::now(),
            renew_at: life.and_then(|life| from_now(life - MARGIN.min(life / 2))),
            ends: life.and_then(from_now),
            rest_until: Instant::now() + rest,
        }
    }
}

fn has_come(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

impl<I: Issuer> Renewed<I> {
    pub fn new(issuer: I) -> Self {
        Self {
            issuer,
            held: Mutex::new(None),
        }
    }

    /// Calls that come together wait for one renewal.
    pub async fn current(&self, rejected: Option<Instant>) -> Result<I::Credential> {
        let mut held = self.held.lock().await;
        let mut is_rejected = false;
        if let Some(held) = &*held {
            is_rejected = rejected.is_some_and(|when| held.issued <= when);
            let is_due = is_rejected || has_come(held.renew_at);
            let rests = Instant::now() < held.rest_until && !has_come(held.ends);
            if !is_due || rests {
                return Ok(held.credential.clone());
            }
        }
        let issued = tokio::time::timeout(ISSUE_WITHIN, self.issuer.issue()).await;
        match (
            issued.unwrap_or(Err("it gave no answer in 2 minutes".into())),
            &mut *held,
        ) {
            (Ok(issued), _) => {
                let rest = if is_rejected { REST } else { Duration::ZERO };
                Ok(held.insert(Held::new(issued, rest)).credential.clone())
            }
            // The issuer may be back before this one ends.
            (Err(_), Some(held)) if !is_rejected && !has_come(held.ends) => {
                held.rest_until = Instant::now() + REST;
                Ok(held.credential.clone())
            }
            (Err(cause), _) => {
                let cause = format!("cannot sign in with {}: {cause:.600}", self.issuer.source());
                Err(Error::new(Code::KeyMissing, cause).fix(self.issuer.fix()))
            }
        }
    }
}

/// An OAuth access token, and the headers that go with it.
#[derive(Clone)]
pub struct Bearer {
    pub token: SecretString,
    pub headers: HeaderMap,
}

impl<I: Issuer<Credential = Bearer>> Signer for Arc<Renewed<I>> {
    fn sign<'a>(
        &'a self,
        request: &'a mut Prepared,
        rejected: Option<Instant>,
    ) -> BoxFuture<'a, Result<Mask>> {
        async move {
            let Bearer { token, headers } = self.current(rejected).await?;
            let token = token.expose_secret();
            let Ok(mut value) = HeaderValue::try_from(format!("Bearer {token}")) else {
                let cause = format!(
                    "the token from {} can't go in a header",
                    self.issuer.source()
                );
                return Err(Error::new(Code::KeyMissing, cause).fix(self.issuer.fix()));
            };
            value.set_sensitive(true);
            request.headers.extend(headers);
            request.headers.insert(AUTHORIZATION, value);
            Ok(Mask::new([token]))
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

    use super::*;

    /// Its credentials count up from 1.
    struct Counter {
        asked: AtomicU32,
        is_down: AtomicBool,
        life: Duration,
    }

    impl Issuer for Counter {
        type Credential = u32;

        fn source(&self) -> String {
            "the counter".into()
        }

        fn fix(&self) -> String {
            "start it".into()
        }

        async fn issue(&self) -> Result<Issued<u32>, String> {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if self.is_down.load(Ordering::SeqCst) {
                return Err("it is down".into());
            }
            Ok(Issued {
                credential: self.asked.fetch_add(1, Ordering::SeqCst) + 1,
                life: Some(self.life),
            })
        }
    }

    fn lasting(life: Duration) -> Renewed<Counter> {
        Renewed::new(Counter {
            asked: 0.into(),
            is_down: false.into(),
            life,
        })
    }

    #[tokio::test(start_paused = true)]
    async fn calls_that_are_rejected_together_share_one_renewal_and_then_the_issuer_rests() {
        let login = lasting(Duration::from_secs(3600));
        assert_eq!(login.current(None).await.unwrap(), 1);
        let rejected = Some(Instant::now());
        let renewed = futures::future::join_all((0..20).map(|_| login.current(rejected))).await;
        assert!(
            renewed
                .into_iter()
                .all(|credential| credential.unwrap() == 2)
        );
        assert_eq!(login.current(Some(Instant::now())).await.unwrap(), 2);
        tokio::time::sleep(REST).await;
        assert_eq!(login.current(Some(Instant::now())).await.unwrap(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_credential_outlasts_its_issuer_but_not_its_own_end() {
        let login = lasting(Duration::from_secs(3600));
        login.current(None).await.unwrap();
        login.issuer.is_down.store(true, Ordering::SeqCst);
        login.held.lock().await.as_mut().unwrap().renew_at = Some(SystemTime::now());
        assert_eq!(login.current(None).await.unwrap(), 1);
        login.held.lock().await.as_mut().unwrap().ends = Some(SystemTime::now());
        let error = login.current(None).await.unwrap_err();
        assert_eq!(error.message, "cannot sign in with the counter: it is down");
        login.issuer.is_down.store(false, Ordering::SeqCst);
        assert_eq!(login.current(None).await.unwrap(), 2);
    }
}
