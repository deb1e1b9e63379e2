//! Text for people: aligned columns, and names that cannot drive the terminal.

/// Control characters are shown as escapes. `--json` gives names exactly.
pub fn printable(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

pub fn align<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let padded = row.iter().zip(widths).take(COLUMNS - 1).map(|(cell, width)| format!("{cell:width$}  "));
        padded.chain([row[COLUMNS - 1].clone()]).collect()
    };
    rows.iter().map(line).collect()
}
