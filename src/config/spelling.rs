//! Tells a misspelt key from another key.

/// Whether `key` is `known` with a slip of the hand: another case or separator, or one or two
/// letters added, dropped, changed or swapped. `known` with a further word is a key of its own.
pub fn is_near_miss(key: &str, known: &str) -> bool {
    let has_further_word = key
        .strip_suffix(known)
        .is_some_and(|rest| rest.len() > 1 && rest.ends_with('_'))
        || key
            .strip_prefix(known)
            .is_some_and(|rest| rest.len() > 1 && rest.starts_with('_'));
    if key == known || has_further_word || key.len().abs_diff(known.len()) > 4 {
        return false;
    }
    let letters = |name: &str| -> Vec<u8> {
        let letters = name.bytes().filter(u8::is_ascii_alphanumeric);
        letters.map(|letter| letter.to_ascii_lowercase()).collect()
    };
    // Two edits turn a short word, as in `rotary_pct`, into another real one.
    let is_short = known.rsplit('_').next().is_some_and(|word| word.len() < 5);
    is_within(&letters(key), &letters(known), if is_short { 1 } else { 2 })
}

fn is_within(a: &[u8], b: &[u8], edits: usize) -> bool {
    let common = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let (a, b) = (&a[common..], &b[common..]);
    if a.is_empty() || b.is_empty() || edits == 0 {
        return a.len().max(b.len()) <= edits;
    }
    let is_swapped = a.get(1) == b.first() && b.get(1) == a.first();
    let mut skips = [(1, 0), (0, 1), (1, 1)]
        .into_iter()
        .chain(is_swapped.then_some((2, 2)));
    skips.any(|(i, j)| is_within(&a[i..], &b[j..], edits - 1))
}
