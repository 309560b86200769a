//! Matches routing keys against topic patterns.

use smol_str::SmolStr;

/// A topic pattern whose `*` may have a name, as in `order.{region}.#`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TopicPattern(Vec<Word>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Word {
    Literal(SmolStr),
    SingleWildcard(Option<SmolStr>),
    MultiWildcard,
}

/// Splits `key` at dots. The empty key has no words, but an empty word between two dots counts.
fn split_words(key: &str) -> impl Iterator<Item = &str> + Clone {
    key.split('.').take(if key.is_empty() { 0 } else { usize::MAX })
}

impl TopicPattern {
    pub fn new(text: &str) -> Self {
        let parse_word =
            |word: &str| match word.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
                Some(name) => Word::SingleWildcard(Some(name.trim().into())),
                None if word == "*" => Word::SingleWildcard(None),
                None if word == "#" => Word::MultiWildcard,
                None => Word::Literal(word.into()),
            };
        Self(split_words(text).map(parse_word).collect())
    }

    /// Returns the binding key for the broker, with each `{name}` replaced by `*`.
    pub fn binding_key(&self) -> SmolStr {
        let text = self.0.iter().map(|word| match word {
            Word::Literal(text) => text.as_str(),
            Word::SingleWildcard(_) => "*",
            Word::MultiWildcard => "#",
        });
        text.collect::<Vec<_>>().join(".").into()
    }

    pub fn capture_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|word| match word {
            Word::SingleWildcard(name) => name.as_deref(),
            _ => None,
        })
    }

    /// Returns the words of `key` that the named wildcards capture, or `None` if `key` does not
    /// match. Each `#` matches as few words as possible.
    pub fn capture<'k>(&self, key: &'k str) -> Option<Vec<&'k str>> {
        let mut index = 0;
        let mut remaining_words = split_words(key);
        let mut captured = Vec::new();
        // Backtracking only to the latest `#` finds every match, and avoids exponential time.
        let mut backtrack_point = None;
        loop {
            let expected = self.0.get(index);
            index += 1;
            if expected == Some(&Word::MultiWildcard) {
                backtrack_point = Some((index, remaining_words.clone(), captured.len()));
                continue;
            }
            match (expected, remaining_words.next()) {
                (None, None) => return Some(captured),
                (Some(Word::Literal(text)), Some(word)) if text == word => {}
                (Some(Word::SingleWildcard(name)), Some(word)) => {
                    captured.extend(name.as_ref().map(|_| word))
                }
                _ => {
                    let (resume_index, resume_words, captured_count) = backtrack_point.as_mut()?;
                    resume_words.next()?;
                    index = *resume_index;
                    remaining_words = resume_words.clone();
                    captured.truncate(*captured_count);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, sample::select};

    fn capture_recursively<'k>(pattern: &[&str], key: &[&'k str]) -> Option<Vec<&'k str>> {
        match (pattern, key) {
            ([], []) => Some(Vec::new()),
            (["#", rest @ ..], _) => {
                (0..=key.len()).find_map(|n| capture_recursively(rest, &key[n..]))
            }
            (["{x}", rest @ ..], [word, key_rest @ ..]) => {
                Some([vec![*word], capture_recursively(rest, key_rest)?].concat())
            }
            ([expected, rest @ ..], [word, key_rest @ ..])
                if *expected == "*" || expected == word =>
            {
                capture_recursively(rest, key_rest)
            }
            _ => None,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, ..crate::seeded() })]

        #[test]
        fn captures_match_recursive_definition(
            pattern in vec(select(&["a", "b", "*", "#", "{x}"][..]), 0..6),
            key in vec(select(&["a", "b", "c"][..]), 0..6),
        ) {
            let text = key.join(".");
            let captured = TopicPattern::new(&pattern.join(".")).capture(&text);
            prop_assert_eq!(captured, capture_recursively(&pattern, &key));
        }
    }
}
