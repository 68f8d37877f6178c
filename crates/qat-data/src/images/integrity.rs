//! Tells whether an image file is whole, without decoding it.
//!
//! The JPEG decoder fills what is missing with grey. Its strict mode would also refuse the harmless
//! flaws of files that every viewer shows, such as stray bytes between segments.

use anyhow::{Result, bail, ensure};

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
const JPEG_START: &[u8] = &[0xff, 0xd8];
const JPEG_END: u8 = 0xd9;

/// Refuses a file that is empty or cut short, and a PNG whose pixels do not match their checksums.
pub fn check_whole(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.is_empty(), "the file is empty; restore or remove it");
    let is_whole = match (
        bytes.strip_prefix(PNG_SIGNATURE),
        bytes.strip_prefix(JPEG_START),
    ) {
        (Some(chunks), _) => is_whole_png(chunks),
        (_, Some(segments)) => is_whole_jpeg(segments),
        _ => bail!("it is no JPEG or PNG image, whatever its name says; convert or remove it"),
    };
    ensure!(
        is_whole,
        "the file is cut short or damaged; restore or remove it"
    );
    Ok(())
}

/// Each chunk has its length, a type of four letters, its data, and the CRC of those two.
fn is_whole_png(mut chunks: &[u8]) -> bool {
    while let Some((length, rest)) = chunks.split_first_chunk() {
        let length = (u32::from_be_bytes(*length) as usize).saturating_add(4);
        let Some((chunk, rest)) = rest.split_at_checked(length) else {
            return false;
        };
        if chunk.starts_with(b"IEND") {
            return true;
        }
        let Some((checksum, rest)) = rest.split_first_chunk() else {
            return false;
        };
        if chunk.starts_with(b"IDAT") && crc32fast::hash(chunk) != u32::from_be_bytes(*checksum) {
            return false;
        }
        chunks = rest;
    }
    false
}

/// Follows the markers to the one that ends the image. Segments are passed over, as a thumbnail in
/// one has its own end.
fn is_whole_jpeg(mut rest: &[u8]) -> bool {
    while let Some(at) = rest.iter().position(|&byte| byte == 0xff) {
        rest = &rest[at + 1..];
        match *rest {
            [JPEG_END, ..] => return true,
            // An escaped or a filling byte, or a marker with no segment.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            [_, high, low, ..] => {
                rest = rest
                    .get(1 + usize::from(u16::from_be_bytes([high, low]))..)
                    .unwrap_or_default()
            }
            _ => return false,
        }
    }
    false
}
