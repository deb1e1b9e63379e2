//! Globs as a shell or HDFS spells them: `*`, `?`, `**`, `[a-z]`, `[!a]` or `[^a]`, `{a,b}`, and `\` to escape.

use glob::{MatchOptions, Pattern};
use shardmill_base::limits::PATH_BYTES_MAX;

const ALTERNATIVES_MAX: usize = 10_000;

/// `*` and `?` match neither `/` nor a leading dot.
pub(crate) const LIKE_A_SHELL: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// A glob, as the patterns that its braces stand for.
pub struct Glob(pub(crate) Vec<Pattern>);

impl Glob {
    /// `None` if `text` has nothing special in it, or is not a valid glob.
    pub fn parse(text: &str) -> Option<Self> {
        let mut rest = (text.len() <= PATH_BYTES_MAX && text.contains(['*', '?', '[', '{', '\\']))
            .then_some(text.chars().peekable())?;
        let (texts, None) = sequence(&mut rest, false)? else { return None };
        texts.iter().map(|text| Pattern::new(text).ok()).collect::<Option<_>>().map(Self)
    }

    pub fn matches(&self, path: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches_with(path, LIKE_A_SHELL))
    }
}

/// Respells the text for the `glob` crate, up to its end or, in braces, to the `,` or `}` that it also returns.
fn sequence(rest: &mut std::iter::Peekable<std::str::Chars>, in_braces: bool) -> Option<(Vec<String>, Option<char>)> {
    let mut texts = vec![String::new()];
    while let Some(next) = rest.next() {
        let choices = match next {
            ',' | '}' if in_braces => return Some((texts, Some(next))),
            '\\' => vec![Pattern::escape(&rest.next()?.to_string())],
            '[' => {
                let mut class =
                    String::from(if rest.next_if(|it| matches!(it, '^' | '!')).is_some() { "[!" } else { "[" });
                class.push(rest.next()?);
                class.extend(std::iter::from_fn(|| rest.next_if(|&it| it != ']')));
                class.push(rest.next()?);
                vec![class]
            }
            '{' => {
                let mut choices = Vec::new();
                loop {
                    let (mut choice, end) = sequence(rest, true)?;
                    choices.append(&mut choice);
                    if end? == '}' {
                        break choices;
                    }
                }
            }
            plain => vec![plain.into()],
        };
        (texts.len() * choices.len() <= ALTERNATIVES_MAX).then_some(())?;
        match &choices[..] {
            [only] => texts.iter_mut().for_each(|text| text.push_str(only)),
            _ => {
                texts =
                    texts.iter().flat_map(|text| choices.iter().map(move |choice| format!("{text}{choice}"))).collect()
            }
        }
    }
    Some((texts, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_matches_what_a_shell_would() {
        let names = ["a", "b", "^", "_s", ".h", "r[1]", "r1", "a,b"];
        let cases: [(_, &[_]); 6] = [
            ("[^_ar]*", &["b", "^"]),
            ("[!_ar]*", &["b", "^"]),
            ("{a,r{1,2},.?}", &["a", ".h", "r1"]),
            (r"r\[1\]", &["r[1]"]),
            ("r[1]", &["r1"]),
            ("{a[,]b,b}", &["b", "a,b"]),
        ];
        for (text, expected) in cases {
            let glob = Glob::parse(text).unwrap();
            assert!(names.iter().filter(|name| glob.matches(name)).eq(expected), "{text}");
        }
        assert!(["plain", "{a", "[a", &"{a,b}".repeat(20)].into_iter().all(|text| Glob::parse(text).is_none()));
    }
}
