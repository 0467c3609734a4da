//! A generous estimate of the tokens in a document or a sound, for a provider that can't count them
//! beforehand.

use std::borrow::Cow;
use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;

/// Providers give the model each page as a picture, and its text besides.
const PICTURE_OF_A_PAGE: u64 = 6000;
/// Of a page's drawing commands, most of which are not its text.
const DRAWING_BYTES_PER_TOKEN: u64 = 2;
/// Providers count 32 tokens a second at most, and speech at 3 kbit/s takes 512 characters of
/// base64.
const SOUND_BYTES_PER_TOKEN: u64 = 16;
/// For all the documents of one request. Past it they are unknown.
const MAX_INFLATED: u64 = 128 << 20;
/// Of each stream. A larger one is mostly a picture, which needn't be read.
const MAX_STREAM: u64 = 4 << 20;
const MAX_STREAMS: usize = 100_000;

pub struct Media<'a> {
    pub media_type: Cow<'a, str>,
    pub base64: Cow<'a, str>,
}

impl Media<'_> {
    pub fn into_owned(self) -> Media<'static> {
        Media {
            media_type: self.media_type.into_owned().into(),
            base64: self.base64.into_owned().into(),
        }
    }
}

/// `None` if any is of a kind that can't be told, such as a film. This can take a while.
pub fn tokens(all: &[Media<'_>]) -> Option<u64> {
    let mut room = MAX_INFLATED;
    let mut tokens = 0u64;
    for media in all {
        let own = if media.media_type.starts_with("audio/") && !media.base64.is_empty() {
            media.base64.len() as u64 / SOUND_BYTES_PER_TOKEN
        } else {
            let pdf = STANDARD.decode(media.base64.as_bytes()).ok()?;
            pdf_tokens(&pdf, &mut room)?
        };
        tokens = tokens.saturating_add(own);
    }
    Some(tokens)
}

/// The file is searched and not parsed, so a page that was deleted or replaced still counts.
fn pdf_tokens(pdf: &[u8], room: &mut u64) -> Option<u64> {
    if !pdf.starts_with(b"%PDF-") || contains(pdf, b"/Encrypt") {
        return None;
    }
    let mut pages = Pages::default();
    pages.search(pdf);
    let mut drawing_bytes = 0;
    let mut rest = pdf;
    for _ in 0..MAX_STREAMS {
        let Some(start) = memmem::find(rest, b"stream") else {
            let pages = pages.objects.max(pages.declared);
            let pictures = pages.saturating_mul(PICTURE_OF_A_PAGE);
            return (pages > 0)
                .then_some(pictures.saturating_add(drawing_bytes / DRAWING_BYTES_PER_TOKEN));
        };
        let content = rest[start + b"stream".len()..].trim_ascii_start();
        let (stream, after) =
            content.split_at(memmem::find(content, b"endstream").unwrap_or(content.len()));
        rest = after.strip_prefix(b"endstream").unwrap_or(after);

        let mut inflated = Vec::new();
        // One that isn't compressed fails at once, and is taken as it is.
        let _ = flate2::read::ZlibDecoder::new(stream)
            .take(MAX_STREAM)
            .read_to_end(&mut inflated);
        *room = room.checked_sub(inflated.len() as u64)?;
        if inflated.len() as u64 == MAX_STREAM && starts_as_text(&inflated) {
            return None;
        }
        pages.search(&inflated);
        let stream = if inflated.is_empty() {
            stream
        } else {
            &inflated
        };
        if draws_text(stream) {
            drawing_bytes += stream.len() as u64;
        }
    }
    None
}

fn contains(bytes: &[u8], word: &[u8]) -> bool {
    memmem::find(bytes, word).is_some()
}

/// Fonts and pictures hold these letters too, by chance, but they don't start as text does.
fn draws_text(stream: &[u8]) -> bool {
    starts_as_text(stream) && contains(stream, b"BT") && contains(stream, b"Tf")
}

fn starts_as_text(stream: &[u8]) -> bool {
    stream
        .iter()
        .take(16)
        .all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

#[derive(Default)]
struct Pages {
    objects: u64,
    /// The largest count in the tree of pages, which may list one object many times.
    declared: u64,
}

impl Pages {
    fn search(&mut self, bytes: &[u8]) {
        for start in memmem::find_iter(bytes, b"/Page") {
            let next = bytes.get(start + b"/Page".len());
            self.objects += u64::from(next.is_none_or(|byte| !byte.is_ascii_alphanumeric()));
        }
        for start in memmem::find_iter(bytes, b"/Count") {
            let digits = bytes[start + b"/Count".len()..]
                .trim_ascii_start()
                .iter()
                .take_while(|byte| byte.is_ascii_digit());
            let count = digits.fold(0u64, |count, digit| {
                count
                    .saturating_mul(10)
                    .saturating_add((digit - b'0').into())
            });
            self.declared = self.declared.max(count);
        }
    }
}
