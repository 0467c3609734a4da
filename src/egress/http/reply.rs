//! Replies on their way to the program.

use std::io;

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Body, grpc};
use crate::net::mask::Mask;

pub fn of_our_own(
    status: StatusCode,
    content_type: &'static str,
    content: Vec<u8>,
) -> Response<Body> {
    let mut response = Response::new(
        Full::from(content)
            .map_err(|never| match never {})
            .boxed_unsync(),
    );
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn relay(response: Response<Incoming>, mask: Option<Mask>) -> io::Result<Response<Body>> {
    let (mut head, body) = response.into_parts();
    // An HTTP/1.0 reply would end by closing, which hides a cut.
    head.version = hyper::Version::HTTP_11;
    let body = body.map_err(io::Error::other).boxed_unsync();
    let Some(mask) = mask else {
        return Ok(Response::from_parts(head, body));
    };

    // The reason phrase and the headers' letter case are in here.
    head.extensions.clear();
    head.headers = masked_headers(&head.headers, &mask);
    // gRPC tells an error by the headers' being all that there is.
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, body));
    }
    let masking = Masking {
        messages: grpc::is_named_in(&head.headers).then(|| grpc::Messages::of_reply(&head.headers)),
        body: decoded(body, &mut head.headers)?,
        mask,
        held: Vec::new(),
        trailers: None,
    };
    let frames = futures::stream::try_unfold(masking, |mut masking| async {
        io::Result::Ok(masking.next().await?.map(|frame| (frame, masking)))
    });
    Ok(Response::from_parts(
        head,
        StreamBody::new(frames).boxed_unsync(),
    ))
}

fn masked_headers(headers: &HeaderMap, mask: &Mask) -> HeaderMap {
    let mut masked = HeaderMap::new();
    for (name, value) in headers {
        // gRPC reads such a value as base64, and stars are none.
        if name.as_str().ends_with("-bin") && mask.finds(value.as_bytes()) {
            continue;
        }
        if let Some(value) = mask.header(value) {
            masked.append(name, value);
        }
    }
    masked
}

struct Masking {
    body: Body,
    mask: Mask,
    /// An ending that could be the start of a secret.
    held: Vec<u8>,
    /// Only for gRPC.
    messages: Option<grpc::Messages>,
    /// They have come, and go on after what is held.
    trailers: Option<HeaderMap>,
}

impl Masking {
    async fn next(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        while let Some(frame) = self.body.frame().await.transpose()? {
            let released = match (frame.into_data(), &mut self.messages) {
                (Ok(chunk), Some(messages)) => messages.push(chunk, &self.mask, &mut self.held)?,
                (Ok(chunk), None) => {
                    self.held.extend_from_slice(&chunk);
                    self.mask.release(&mut self.held, false)
                }
                (Err(other), _) => {
                    self.trailers = other.into_trailers().ok();
                    break;
                }
            };
            if !released.is_empty() {
                return Ok(Some(Frame::data(released.into())));
            }
        }
        // A body that has ended must not be read again.
        self.body = Body::default();
        if !self.held.is_empty() {
            return Ok(Some(Frame::data(std::mem::take(&mut self.held).into())));
        }
        let trailers = self.trailers.take();
        Ok(trailers.map(|trailers| Frame::trailers(masked_headers(&trailers, &self.mask))))
    }
}

/// Some servers compress although they were asked not to, and a secret can't be found in that.
fn decoded(body: Body, headers: &mut HeaderMap) -> io::Result<Body> {
    let encodings: Vec<_> = headers
        .get_all(header::CONTENT_ENCODING)
        .iter()
        .map(|value| value.as_bytes().to_ascii_lowercase())
        .collect();
    let encoding = encodings.concat();
    if matches!(encoding.as_slice(), b"" | b"identity") {
        return Ok(body);
    }
    let chunks = body.into_data_stream();
    let decoded = match encoding.as_slice() {
        b"gzip" | b"x-gzip" => {
            let mut decoder = GzipDecoder::new(StreamReader::new(chunks));
            decoder.multiple_members(true);
            ReaderStream::new(decoder).boxed()
        }
        b"deflate" => ReaderStream::new(ZlibDecoder::new(StreamReader::new(chunks))).boxed(),
        b"br" => ReaderStream::new(BrotliDecoder::new(StreamReader::new(chunks))).boxed(),
        b"zstd" => {
            let mut decoder = ZstdDecoder::new(StreamReader::new(chunks));
            decoder.multiple_members(true);
            ReaderStream::new(decoder).boxed()
        }
        _ => {
            return Err(io::Error::other(
                "it answered in an encoding in which a secret can't be masked",
            ));
        }
    };
    headers.remove(header::CONTENT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
    Ok(StreamBody::new(decoded.map_ok(Frame::data)).boxed_unsync())
}
