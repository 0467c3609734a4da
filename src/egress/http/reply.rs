//! Replies on their way to the program.

use std::io;

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use tokio_util::io::{ReaderStream, StreamReader};

use super::Body;
use crate::net::mask::Mask;

type Chunks = BoxStream<'static, io::Result<Bytes>>;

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
    let Some(mask) = mask else {
        return Ok(Response::from_parts(
            head,
            body.map_err(io::Error::other).boxed_unsync(),
        ));
    };

    // The reason phrase and the headers' letter case are in here.
    head.extensions.clear();
    head.headers = head
        .headers
        .iter()
        .filter_map(|(name, value)| Some((name.clone(), mask.header(value)?)))
        .collect();
    let is_empty = body.is_end_stream();
    let chunks = body.into_data_stream().map_err(io::Error::other).boxed();
    let chunks = if is_empty {
        chunks
    } else {
        decoded(chunks, &mut head.headers)?
    };
    Ok(Response::from_parts(
        head,
        StreamBody::new(mask.stream(chunks).map_ok(Frame::data)).boxed_unsync(),
    ))
}

/// Some servers compress although they were asked not to, and a secret can't be found in that.
fn decoded(chunks: Chunks, headers: &mut HeaderMap) -> io::Result<Chunks> {
    let encodings: Vec<_> = headers
        .get_all(header::CONTENT_ENCODING)
        .iter()
        .map(|value| value.as_bytes().to_ascii_lowercase())
        .collect();
    let decoded = match encodings.concat().as_slice() {
        b"" | b"identity" => return Ok(chunks),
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
    Ok(decoded)
}
