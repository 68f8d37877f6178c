//! Tokenizes a long text piece by piece, since an encoding with offsets takes hundreds of times the
//! memory of its text.

const PIECE_BYTES: usize = 16 << 10;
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
    let mut start = 0;
    loop {
        let end = cut_near(text, start + PIECE_BYTES);
        let is_last = end == text.len();
        let window_start = cut_near(text, start.saturating_sub(CONTEXT_BYTES));
        let window = tokenizer.encode(
            &text[window_start..cut_near(text, end + CONTEXT_BYTES)],
            false,
        )?;
        // A token belongs to the piece in which it starts.
        let own = start..if is_last { usize::MAX } else { end };
        let tokens = window.get_ids().iter().zip(window.get_offsets());
        let ids: Vec<u32> = tokens
            .filter(|(_, (offset, _))| own.contains(&(window_start + offset)))
            .map(|(&id, _)| id)
            .collect();
        if !take(&ids) || is_last {
            return Ok(());
        }
        start = end;
    }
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
