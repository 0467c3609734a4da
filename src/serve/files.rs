//! `/files`: the content of a sandbox's files, streamed both ways.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use async_compression::tokio::bufread::GzipDecoder;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use hyper::body::{Body, Incoming};
use hyper::{Method, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};

use super::filesystem::name_of;
use super::reply::{self, Answer, Fault, Request, header, parameter};
use super::sandboxes::Sandbox;
use super::secret::{Secret, digest};
use crate::app::joining::errands;
use crate::error::{Code, Context, Error};
use crate::text;

const MAX_FILES: usize = 10_000;
/// Of a part's headers, which are held whole.
const MAX_PART_HEAD: u64 = 1 << 20;

/// A URL that the SDK has signed with a sandbox's access token.
pub struct Signed {
    signature: String,
    before_token: String,
    after_token: String,
}

impl Signed {
    pub fn of(request: &Request) -> Answer<Self> {
        let field = |name| parameter(request, name).unwrap_or_default();
        let operation = if request.method() == Method::GET {
            "read"
        } else {
            "write"
        };
        let mut after_token = String::new();
        if let Some(expiry) = parameter(request, "signature_expiration") {
            if !expiry
                .parse()
                .is_ok_and(|at: i64| at >= Timestamp::now().as_second())
            {
                return Err(Fault::new(StatusCode::UNAUTHORIZED, "this URL has expired"));
            }
            after_token = format!(":{expiry}");
        }
        Ok(Self {
            signature: field("signature"),
            before_token: format!("{}:{operation}:{}:", field("path"), field("username")),
            after_token,
        })
    }

    pub fn is_by(&self, token: &Secret) -> bool {
        let signed = [&self.before_token, token.expose(), &self.after_token].concat();
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(digest(&signed)));
        digest(&expected) == digest(&self.signature)
    }
}

fn no_path() -> Fault {
    Fault::invalid("`path` is missing")
}

pub async fn download(sandbox: &Sandbox, request: Request) -> Answer {
    let path = parameter(&request, "path").ok_or_else(no_path)?;
    let (_, mut errand) = errands::read(&sandbox.inside.client, &path).await?;
    let (parts, mut reply) = reply::streamed("application/octet-stream");
    // A browser must not run it as a page of the server's.
    reply::set(&mut reply, "content-disposition", "attachment");
    reply::set(&mut reply, "x-content-type-options", "nosniff");
    tokio::spawn(async move {
        let sending = async {
            while let Some(part) = errand.next_bytes().await.transpose() {
                let has_failed = part.is_err();
                if parts.send(part.map_err(io::Error::other)).await.is_err() || has_failed {
                    return;
                }
            }
        };
        tokio::select! {
            () = sending => {}
            () = parts.closed() => {}
        }
    });
    Ok(reply)
}

pub async fn upload(sandbox: &Sandbox, request: Request) -> Answer {
    let path = parameter(&request, "path").filter(|path| !path.is_empty());
    let kind = header(&request, "content-type").unwrap_or_default();
    let boundary = multer::parse_boundary(kind).ok();
    let encoding = header(&request, "content-encoding").map(str::to_ascii_lowercase);
    let mut body = request.into_body();
    let limit = sandbox.terms.limits.disk_bytes;
    let written = match (boundary, encoding.as_deref()) {
        _ if body.size_hint().lower() > limit => Err(too_large(limit).into()),
        (Some(boundary), None) => write_parts(sandbox, path, boundary, &mut body).await,
        (None, None) => write(sandbox, path, content_of(&mut body)).await,
        (None, Some("gzip")) => {
            let packed = StreamReader::new(content_of(&mut body));
            write(sandbox, path, ReaderStream::new(GzipDecoder::new(packed))).await
        }
        (_, Some(other)) => Err(Fault::unsupported(format!("the encoding `{other}` here"))),
    };
    reply::drop_rest(&mut body).await;
    reply::ok(&written?.into())
}

fn too_large(limit: u64) -> Error {
    let cause = format!(
        "the upload is larger than the sandbox's disk of {}",
        text::size(limit)
    );
    Error::new(Code::FileTooLarge, cause)
}

fn content_of(body: &mut Incoming) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    futures::stream::try_unfold(body, async |body| {
        // Otherwise multer would take all that has come before it gave any.
        tokio::task::yield_now().await;
        match reply::next_part(body).await {
            Ok(part) => Ok(part.map(|part| (part, body))),
            Err(fault) => Err(io::Error::other(fault.message)),
        }
    })
    .boxed()
}

async fn write(
    sandbox: &Sandbox,
    path: Option<String>,
    content: impl Stream<Item = io::Result<Bytes>>,
) -> Answer<Vec<Value>> {
    let limit = sandbox.terms.limits.disk_bytes;
    let mut size = 0;
    let content = content.map(move |part| {
        let part = part.context(Code::Usage, || "cannot take the upload")?;
        size += part.len() as u64;
        if size > limit {
            return Err(too_large(limit));
        }
        Ok(part)
    });
    let entry = errands::write(&sandbox.inside.client, &path.ok_or_else(no_path)?, content).await?;
    Ok(vec![
        json!({"name": name_of(&entry), "type": "file", "path": entry.path}),
    ])
}

/// With a `path`, each part goes there. So a URL that was signed for one file writes no other.
async fn write_parts(
    sandbox: &Sandbox,
    path: Option<String>,
    boundary: String,
    body: &mut Incoming,
) -> Answer<Vec<Value>> {
    // multer holds whatever it has been given and has not yet made sense of.
    let held = AtomicU64::new(0);
    let content = content_of(body).map(|part| {
        let part = part?;
        if held.fetch_add(part.len() as u64, Ordering::Relaxed) > MAX_PART_HEAD {
            return Err(io::Error::other("a part's headers are too long"));
        }
        Ok(part)
    });
    let mut parts = multer::Multipart::new(content, boundary);
    let malformed = |cause| Fault::invalid(format!("the upload can't be read: {cause}"));
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(malformed)? {
        if written.len() == MAX_FILES {
            return Err(Fault::invalid(format!(
                "an upload can have {MAX_FILES} files at most"
            )));
        }
        held.store(0, Ordering::Relaxed);
        let path = path.clone().or(part.file_name().map(unescaped));
        let content = part.map_err(io::Error::other).map_ok(|bytes| {
            held.store(0, Ordering::Relaxed);
            bytes
        });
        written.extend(write(sandbox, path, content).await?);
    }
    Ok(written)
}

/// As HTML forms write a file's name.
fn unescaped(name: &str) -> String {
    name.replace("%22", "\"")
        .replace("%0A", "\n")
        .replace("%0D", "\r")
        .replace("\\\\", "\\")
}
