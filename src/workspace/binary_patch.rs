//! A binary file in git's patch format, which `git apply` checks against the hashes of both sides.

use std::fs::File;
use std::io::{self, Read, Write};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};

use super::changes::Side;

const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BYTES_IN_A_LINE: u64 = 52;

pub fn write(sides: [Option<&Side>; 2], content: &File, out: &mut dyn Write) -> io::Result<()> {
    let [before, after] = sides.map(|side| side.map_or(Ok("0".repeat(40)), |side| blob_id(side, content)));
    writeln!(out, "index {}..{}\nGIT binary patch", before?, after?)?;
    // The second hunk lets the patch be reversed.
    for side in sides.into_iter().rev() {
        let span = side.map(|side| side.content).unwrap_or_default();
        writeln!(out, "literal {}", span.size)?;
        let (mut packed, mut line) =
            (flate2::read::ZlibEncoder::new(span.reader(content), flate2::Compression::fast()), Vec::new());
        while let count @ 1.. = (&mut packed).take(BYTES_IN_A_LINE).read_to_end(&mut line)? {
            line.resize(count.next_multiple_of(4), 0);
            let groups = line.as_chunks().0.iter().map(|group| u32::from_be_bytes(*group));
            let digits = groups
                .flat_map(|group| (0..5).rev().map(move |place| DIGITS[(group / 85u32.pow(place) % 85) as usize]));
            // The line's length is a letter, and those follow the ten numerals.
            out.write_all(&[DIGITS[count + 9]].into_iter().chain(digits).chain(*b"\n").collect::<Vec<_>>())?;
            line.clear();
        }
        writeln!(out)?;
    }
    Ok(())
}

fn blob_id(side: &Side, content: &File) -> io::Result<String> {
    let (mut hash, mut reader, mut buffer) =
        (Context::new(&SHA1_FOR_LEGACY_USE_ONLY), side.content.reader(content), vec![0; 64 << 10]);
    hash.update(format!("blob {}\0", side.content.size).as_bytes());
    while let count @ 1.. = reader.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex::encode(hash.finish()))
}
