//! Tokenizes a long text piece by piece, since an encoding with offsets takes hundreds of times the
//! memory of its text.

use std::ops::Range;

use rayon::prelude::*;

const PIECE_BYTES: usize = 16 << 10;
const PIECES_AT_ONCE: usize = 64;
/// Each piece is tokenized with so much of the text around it, so that its ends are split as in the
/// whole text.
const CONTEXT_BYTES: usize = 512;

/// Gives `take` the ids of each piece of a text in turn, without special tokens, for as long as it
/// returns true.
pub fn for_each_piece(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    mut take: impl FnMut(&[u32]) -> bool,
) -> tokenizers::Result<()> {
    if text.len() <= PIECE_BYTES {
        take(tokenizer.encode_fast(text, false)?.get_ids());
        return Ok(());
    }
    let mut cuts = vec![0];
    while let Some(&start) = cuts.last().filter(|&&start| start < text.len()) {
        cuts.push(cut_near(text, start + PIECE_BYTES));
    }
    let pieces: Vec<Range<usize>> = cuts.windows(2).map(|ends| ends[0]..ends[1]).collect();
    // A text that is truncated mostly needs no more than its first piece.
    let (first, rest) = pieces.split_at(1);
    for group in [first].into_iter().chain(rest.chunks(PIECES_AT_ONCE)) {
        let ids = group.par_iter().map(|piece| ids_of(tokenizer, text, piece));
        for ids in ids.collect::<Vec<_>>() {
            if !take(&ids?) {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Returns the ids of the tokens that start in this piece of a text.
fn ids_of(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    piece: &Range<usize>,
) -> tokenizers::Result<Vec<u32>> {
    let window_start = cut_near(text, piece.start.saturating_sub(CONTEXT_BYTES));
    let window_end = cut_near(text, piece.end + CONTEXT_BYTES);
    let window = tokenizer.encode(&text[window_start..window_end], false)?;
    let is_last = piece.end == text.len();
    let own = piece.start..if is_last { usize::MAX } else { piece.end };
    let tokens = window.get_ids().iter().zip(window.get_offsets());
    Ok(tokens
        .filter(|(_, (offset, _))| own.contains(&(window_start + offset)))
        .map(|(&id, _)| id)
        .collect())
}

/// Returns a place at or shortly before this one to cut a text: before a space, if there is one.
fn cut_near(text: &str, place: usize) -> usize {
    if place >= text.len() {
        return text.len();
    }
    let place = text.floor_char_boundary(place);
    let earliest = text.floor_char_boundary(place.saturating_sub(CONTEXT_BYTES / 2));
    text[earliest..place]
        .rfind(' ')
        .map_or(place, |at| earliest + at)
}
