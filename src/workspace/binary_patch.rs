//! A binary file in git's patch format, which `git apply` checks against the hashes of both sides.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};

use ring::digest::SHA1_FOR_LEGACY_USE_ONLY;

use super::blob::blob_id;
use super::changes::Side;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BYTES_IN_A_LINE: u64 = 52;

pub fn write(sides: [Option<&Side>; 2], content: &File, out: &mut dyn Write) -> io::Result<()> {
    let [before, after] =
        sides.map(|side| side.map_or(Ok("0".repeat(40)), |side| id_of(side, content)));
    writeln!(out, "index {}..{}\nGIT binary patch", before?, after?)?;
    // The second hunk lets the patch be reversed.
    for side in sides.into_iter().rev() {
        let span = side.map(|side| side.content).unwrap_or_default();
        writeln!(out, "literal {}", span.size)?;
        let mut packed =
            flate2::read::ZlibEncoder::new(span.reader(content), flate2::Compression::fast());
        let mut line = Vec::new();
        while let count @ 1.. = (&mut packed).take(BYTES_IN_A_LINE).read_to_end(&mut line)? {
            line.resize(count.next_multiple_of(4), 0);
            let groups = line
                .as_chunks()
                .0
                .iter()
                .map(|group| u32::from_be_bytes(*group));
            let digits = groups.flat_map(|group| {
                (0..5)
                    .rev()
                    .map(move |place| DIGITS[(group / 85u32.pow(place) % 85) as usize])
            });
            // The line's length is a letter, and those follow the ten numerals.
            out.write_all(
                &[DIGITS[count + 9]]
                    .into_iter()
                    .chain(digits)
                    .chain(*b"\n")
                    .collect::<Vec<_>>(),
            )?;
            line.clear();
        }
        writeln!(out)?;
    }
    Ok(())
}

fn id_of(side: &Side, content: &File) -> io::Result<String> {
    blob_id(
        &SHA1_FOR_LEGACY_USE_ONLY,
        side.content.size,
        side.content.reader(content),
    )
}

/// The value of each byte as a digit, or more than any digit's.
const VALUES: [u8; 256] = {
    let mut values = [u8::MAX; 256];
    let mut value = 0;
    while value < DIGITS.len() {
        values[DIGITS[value] as usize] = value as u8;
        value += 1;
    }
    values
};

/// The content of a `literal` hunk, from the lines after its first.
pub fn read_literal(lines: impl BufRead) -> impl Read {
    flate2::read::ZlibDecoder::new(Base85 {
        lines,
        line: Vec::new(),
        decoded: io::Cursor::default(),
    })
}

struct Base85<R> {
    lines: R,
    line: Vec<u8>,
    decoded: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> Base85<R> {
    fn decode_line(&mut self) -> io::Result<()> {
        const LONGEST_LINE: u64 = 2 + BYTES_IN_A_LINE / 4 * 5;
        let damaged = || io::Error::other("its binary data is damaged");
        self.line.clear();
        (&mut self.lines)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut self.line)?;
        let [length, digits @ .., b'\n'] = self.line.as_slice() else {
            return Err(damaged());
        };
        let count = usize::from(VALUES[usize::from(*length)]).saturating_sub(9);
        if count == 0 || digits.len() != count.div_ceil(4) * 5 {
            return Err(damaged());
        }
        self.decoded.set_position(0);
        let decoded = self.decoded.get_mut();
        decoded.clear();
        for group in digits.as_chunks::<5>().0 {
            let mut number = 0;
            for digit in group {
                let value @ ..85 = VALUES[usize::from(*digit)] else {
                    return Err(damaged());
                };
                number = number * 85 + u64::from(value);
            }
            decoded.extend(u32::try_from(number).map_err(|_| damaged())?.to_be_bytes());
        }
        decoded.truncate(count);
        Ok(())
    }
}

impl<R: BufRead> Read for Base85<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            self.decode_line()?;
        }
        self.decoded.read(buffer)
    }
}
